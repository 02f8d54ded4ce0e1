"""Wraps an optimiser's rule in what all optimisers share, so that all of it is one pass."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._clip import clip_factor
from .._fuse import VARIANT_TYPES, Fused, kernel
from .._symbol import Symbol

_SELECTING = frozenset(VARIANT_TYPES)


class Rule(NamedTuple):
    """What a rule's signature says."""

    update: Fused
    tensors: tuple[str, ...]  # its state of the parameter's shape
    keywords: tuple[str, ...]
    state: tuple[str, ...]  # all of its state


# The lists and scalars for one call of `Rule.update`. Its first lists are `param`, `grad`, `ema`.
Batch = tuple[tuple[Any, ...], dict[str, Any]]


def merged(batches: list[Batch]) -> list[Batch]:
    """Joins batches that run the same program, with scalars for each entry where they differ."""
    alike: dict[Any, list[Batch]] = {}
    for lists, options in batches:
        values = (*lists, *options.values())
        variant = [v if type(v) in _SELECTING or isinstance(v, str) else ... for v in values]
        alike.setdefault((*options, *variant), []).append((lists, options))
    return [_joined(parts) if len(parts) > 1 else parts[0] for parts in alike.values()]


def _joined(parts: list[Batch]) -> Batch:
    all_lists, all_options = zip(*parts, strict=True)
    sizes = [len(lists[0]) for lists in all_lists]

    def join(values: Sequence[Any]) -> Any:
        first = values[0]
        for value in values:
            if value is not first and not (type(value) is type(first) is float and value == first):
                break
        else:
            return first
        joined: list[Any] = []
        for value, size in zip(values, sizes, strict=True):
            joined += value if isinstance(value, (list, tuple)) else [value] * size
        return joined

    options = {key: join([own[key] for own in all_options]) for key in all_options[0]}
    return tuple(map(join, zip(*all_lists, strict=True))), options


def describe(name: str, rule: Any, scalar_state: tuple[str, ...]) -> Rule:
    parameters = list(inspect.signature(rule).parameters.values())
    tensors = tuple(p.name for p in parameters if p.kind != p.KEYWORD_ONLY)[2:]
    keywords = tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)

    def update(
        param: Any,
        grad: Any,
        ema: Any,
        *state: Any,
        maximize_: bool = False,
        norm_: Any = None,
        max_norm_: Any = None,
        decay_: Any = None,
        key_: Any = None,
        count_: Any = None,
        index_: Any = None,
        **options: Any,
    ) -> None:
        grad = -grad if maximize_ else grad.clone()
        if norm_ is not None:
            grad = grad * clip_factor(norm_, max_norm_)
        counters = {key: options[key] for key in scalar_state if key in options}
        copies = {key: symbol.to(torch.float64, copy=True) for key, symbol in counters.items()}
        if "step" in copies:
            copies["step"] += 1
        written = [(x, x.node) for x in (param, *state) if x is not None]

        rule(param, grad, *state, **options | copies)

        for key, symbol in counters.items():
            symbol.overwrite(copies[key])
        for stream, (x, before) in enumerate(written):
            if key_ is not None and x.node != before:
                x.overwrite(x.emit("dither", x, key_ + (count_ << 36) + index_ * 64 + stream, x))
        if ema is not None:
            stored: Symbol = param.like(param)  # as rounded, which is what update() would see
            ema.lerp_(stored, 1 - decay_)

    update.__name__ = name
    # With names for the state lists, errors can use them.
    own = list(inspect.signature(update).parameters.values())
    named = [own[0].replace(name=key) for key in tensors]
    update.__signature__ = inspect.Signature([*own[:3], *named, *own[4:]])  # type: ignore[attr-defined]
    scalars = tuple(key for key in scalar_state if key in keywords)
    return Rule(kernel(update), tensors, keywords, scalars + tensors)
