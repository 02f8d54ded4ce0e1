"""Stochastic rounding: where it applies, and the rewrite of a step's graph.

The random bits follow from a seed, the parameter's place and a count of steps. By default that is
the parameter's own `step`, so a checkpoint needs no key that PyTorch's lack.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._core.graph import Graph, Node
from .._core.rewrite import Rewrite
from .._core.table import OPS
from .._tracing.symbol import Symbol
from ._options import Group

if TYPE_CHECKING:
    from ._base import FusedOptimizer

KEY, COUNT, ENTRIES = "rounding.key", "rounding.count", "rounding.entry"  # scalars of the graph

_GOLDEN = 0x9E3779B97F4A7C15  # spreads small integers over all the bits of a key
_NARROW = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
# For each parameter that any optimiser has rounded, the last seed, and whose it was.
_SEEDS = WeakIdKeyDictionary()


def applies(optimizer: "FusedOptimizer", group: Group, dtype: torch.dtype) -> bool:
    """To the group's parameters of this dtype. By default, wherever a store drops bits."""
    if (rounding := optimizer._keyword(group, "rounding")) is not None:
        return rounding == "stochastic"
    state_dtype = optimizer._keyword(group, "state_dtype")
    if isinstance(state_dtype, torch.dtype) and state_dtype.itemsize < 4:
        return True
    return dtype.itemsize < 4 and optimizer._keyword(group, "master_bits") != 32


def seed_for(optimizer: "FusedOptimizer", group: Group) -> int:
    if "rounding_seed" in group:
        return group["rounding_seed"]
    own = group.get("seed") if "seed" not in optimizer._rule.keywords else None
    return ((optimizer.seed or 0) if own is None else own) * _GOLDEN % 2**62


def is_counted_by(optimizer: "FusedOptimizer", group: Group) -> bool:
    """Whether the group keeps the seed and the count: if either was asked for, or has no other
    way into a checkpoint."""
    return (
        "rounding_step" in group
        or optimizer._keyword(group, "rounding") == "stochastic"
        or seed_for(optimizer, group) != 0
        or "step" not in optimizer.state_keys(group)
        or not all(["step" in rule.keywords for rule in optimizer._rules.values()])
    )


def counts_steps(optimizer: "FusedOptimizer", group: Group) -> bool:
    return len(_drawing(optimizer, group)) > 0 and is_counted_by(optimizer, group)


def options_for(optimizer: "FusedOptimizer", group: Group) -> Group:
    """The graph's scalars, but for `ENTRIES`: each entry's place among all the parameters."""
    count = {COUNT: group.get("rounding_step", 0)} if is_counted_by(optimizer, group) else {}
    return {KEY: seed_for(optimizer, group)} | count


def advance(optimizer: "FusedOptimizer", is_trial: bool, skip: Any = None) -> None:
    """In the groups, the seed and the count travel through any optimiser's state dict."""
    # A trial makes the template that a checkpoint is loaded into, and PyTorch's have no such keys.
    if is_trial:
        ours = (kind for kind in type(optimizer).__mro__ if kind.__module__ == __package__)
        if hasattr(torch.optim, next(ours).__name__):
            return
    for group in optimizer.param_groups:
        if "rounding_step" in group or counts_steps(optimizer, group):
            group["rounding_seed"] = seed_for(optimizer, group)
            count = group.get("rounding_step", 0)
            count += 0 if is_trial else 1 if skip is None else ~skip  # in place, if a tensor
            group["rounding_step"] = count


def _original(param: Tensor) -> Tensor:
    """Of `Offload`'s twin, or else itself."""
    return getattr(param, "twin_of", lambda: param)()


def _drawing(optimizer: "FusedOptimizer", group: Group) -> list[Tensor]:
    dtypes = {x for x in {p.dtype for p in group["params"]} if applies(optimizer, group, x)}
    return [param for param in group["params"] if param.dtype in dtypes] if dtypes else []


def _has_begun(optimizer: "FusedOptimizer", param: Tensor, group: Group) -> bool:
    return "rounding_step" in group or bool(optimizer.state.get(param, {}).get("step", 0))


def renew(optimizer: "FusedOptimizer", restarted: Iterable[Tensor] = ()) -> None:
    """Where a count starts again, in a new optimiser or new state, it takes another seed. With the
    same bits in every round, the same few weights would do all the moving."""
    ids = set(map(id, restarted))
    for group in optimizer.param_groups if _SEEDS and optimizer.seed is None else ():
        if "rounding_step" in group or group.get("seed") is not None:
            continue
        seeds = []
        for param in _drawing(optimizer, group):
            seed, owner = _SEEDS.get(_original(param), (None, optimizer._itself))
            is_new = owner is not optimizer._itself and not _has_begun(optimizer, param, group)
            seeds += [seed] if seed is not None and (is_new or id(param) in ids) else []
        if seeds:
            group.update(rounding_seed=(max(seeds) + _GOLDEN) % 2**62, rounding_step=0)


def note_seeds(optimizer: "FusedOptimizer") -> None:
    for group in optimizer.param_groups:
        seed = seed_for(optimizer, group)
        for param in _drawing(optimizer, group):
            if _has_begun(optimizer, param, group):
                _SEEDS[_original(param)] = seed, optimizer._itself


def _key(new: Rewrite, n: int) -> int:
    """For the n-th rounding. No other rounding, entry or step has the same."""
    place = new.graph.names.index
    count = (
        place(COUNT) if COUNT in new.graph.names else new.add("to", place("step"), literal="int64")
    )
    key = new.add("add", place(KEY), count, new.number(2**36))
    key = new.add("add", key, place(ENTRIES), new.number(64))
    return new.add("add", key, new.number((n % 64 + n // 64 * _GOLDEN) % 2**62), new.number(1))


def noise_for(new: Rewrite, x: Symbol) -> Symbol | None:
    """For one more rounding in a graph that `stochastic` has been through."""
    if KEY not in new.graph.names:
        return None
    return Symbol(new, new.add("noise", _key(new, -1), x.node))


def stochastic(graph: Graph) -> Graph:
    """Makes every rounding stochastic, if the graph has the arguments for that."""
    if KEY not in graph.names:
        return graph
    new, roundings = Rewrite(graph), itertools.count()

    @functools.cache  # so a value that is both stored and read back is rounded once
    def rounded(value: int, like: int) -> int:
        if new.nodes[like].head == "scalar":
            return new.add("as", value, like)
        if new.nodes[like].head == "dither":
            return rounded(value, new.nodes[like].inputs[-1])
        return new.add("dither", value, _key(new, next(roundings)), like)

    def wide(node: int) -> int:
        """The kernels compute in float32 anyway, but PyTorch's own ops would round to nearest."""
        return new.add("widen", node) if new.nodes[node].head in ("list", "dither") else node

    def replace(index: int, node: Node) -> int | None:
        head, inputs, literal = node
        if head in OPS or head == "assign":
            return new.add(head, *map(wide, inputs))
        if head == "like":
            return rounded(new.add(head, inputs[0], wide(inputs[1])), inputs[1])
        if head == "to" and literal in _NARROW:
            return rounded(inputs[0], new.add_node(node))
        return rounded(*inputs) if head == "as" else None

    new.copy(replace)
    return new.result(writes=[(rounded(value, a), a) for value, a in new.writes])
