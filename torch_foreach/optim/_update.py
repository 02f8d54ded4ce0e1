"""Wraps an optimiser's rule in what all optimisers share, so that all of it is one pass."""

import dis
import inspect
import itertools
import re
from typing import Any, NamedTuple

import torch

from .._core.graph import Graph, reachable
from .._ops.clip import clip_factor
from .._tracing.fuse import Fused, kernel
from .._tracing.symbol import FuseError
from . import _pytorch_kernels, _rounding
from ._ema import moved_towards
from ._formats import COUNT, LOW, PACKED_KEYS, formatted
from ._gate import gated, unscaling


class Rule(NamedTuple):
    """What a rule's signature says."""

    update: Fused
    tensors: tuple[str, ...]  # its state of the parameter's shape
    keywords: tuple[str, ...]
    state: tuple[str, ...]  # all of its state
    betas: tuple[tuple[str, int], ...]  # its keywords that come from `betas`, and from where
    is_built_in: bool


def is_built_in(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(f"{__package__}.")


def _rebound_names(function: Any) -> set[str]:
    """The local names that the function assigns to, other than with `+=` and its like."""
    names: set[str] = set()
    for before, ins in itertools.pairwise(dis.get_instructions(inspect.unwrap(function))):
        is_augmented = before.opname.startswith("INPLACE_") or (
            before.opname == "BINARY_OP" and before.argrepr.endswith("=")
        )
        if ins.opname.startswith(("STORE_FAST", "STORE_DEREF")) and not is_augmented:
            targets = ins.argval if isinstance(ins.argval, tuple) else (ins.argval,)
            names.update(targets[: ins.opname.count("STORE")])
    return names


def _check_saved(name: str, rule: Any, state: dict[str, tuple[Any, int]]) -> None:
    """`m = beta * m` looks like an update of the state, and only moves a local name."""
    for key in _rebound_names(rule):
        if key in state and not _is_fed(*state[key]):
            raise FuseError(
                f"foreach.{name}: the rule rebinds `{key}` and never writes that value to it, "
                f"which saves nothing; use `{key}.copy_(...)` or `{key} += ...`, or another name"
            )


def _is_fed(state: Any, before: int) -> bool:
    """Whether it is written and, if it is a tensor, from more than its own value `before`."""
    if state.written is None:
        return False
    nodes = state.builder.nodes
    sources = reachable(nodes, [state.written], values_only=True)
    return {i for i in sources if nodes[i].head == "list"} != {before}


def describe(name: str, rule: Any, scalar_state: tuple[str, ...]) -> Rule:
    parameters = list(inspect.signature(rule).parameters.values())
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    keywords = tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
    scalars = tuple(key for key in scalar_state if key in keywords)

    def update(
        param: Any, grad: Any, average: Any, low: Any, /, *state: Any, **options: Any
    ) -> None:
        if PACKED_KEYS in options:
            count = options.pop(COUNT)
            count.add_(1)
        # The base class's own scalars have a dot in their names, so that no rule's can clash.
        own = {key: options.pop(key) for key in list(options) if "." in key}
        factor = clip_factor(own["clip.norm"], own["clip.bound"]) if "clip.norm" in own else 1
        if "grad.negated" in own:  # as a factor, so that it shares its loops with clipping
            factor = -factor
        grad = grad * factor if own.keys() & {"clip.norm", "grad.negated"} else grad.clone()
        counters = {key: options[key] for key in scalars if key in options}
        copies = {key: symbol.to(torch.float64, copy=True) for key, symbol in counters.items()}
        if "step" in copies:
            copies["step"] += 1

        tensors = dict(zip(positional[:1] + positional[2:], (param, *state), strict=True))
        before = {key: (x, x.peek()) for key, x in (tensors | copies).items() if x is not None}

        rule(param, grad, *state, **options | copies)

        _check_saved(name, rule, before)
        if _rounding.KEY in own and _rounding.COUNT not in own:
            # In float32 it would stop at 2 ** 24, and every later step draw the same bits.
            kept = copies["step"].to(counters["step"], copy=True)
            copies["step"] = torch.where(kept < copies["step"], kept * (1 + 2**-23), copies["step"])
        for key, symbol in counters.items():
            symbol.overwrite(copies[key])
        if average is not None:
            average.overwrite(moved_towards(average, param, own["ema.decay"]))

    def finish(graph: Graph, variant: dict[str, Any]) -> Graph:
        graph = unscaling(gated(formatted(_rounding.stochastic(graph), variant)))
        if is_built_in(rule):
            _pytorch_kernels.offer(rule, graph, variant)
        return graph

    update.__name__ = name
    # With names for the state lists, errors can use them.
    own = list(inspect.signature(update).parameters.values())
    names = ["param", "grad", "ema", LOW, *positional[2:]]
    names = [key + "_" * (key in (*names[at + 1 :], *keywords)) for at, key in enumerate(names)]
    named = [own[0].replace(name=key) for key in names]
    update.__signature__ = inspect.Signature([*named, own[-1].replace(name="_")])  # type: ignore[attr-defined]
    betas = tuple((key, int(key[4:]) - 1) for key in keywords if re.fullmatch("beta[1-9]", key))
    return Rule(
        kernel(update, finish, None if is_built_in(rule) else rule),
        tuple(positional[2:]),
        keywords,
        (*scalars, *positional[2:]),
        betas,
        is_built_in(rule),
    )
