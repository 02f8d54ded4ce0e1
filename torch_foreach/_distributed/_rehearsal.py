"""Raises what a call would, before the first of its several steps has written anything."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._arguments import naming_keys
from .._loop import entry_of, run_entry
from .._native import native
from ._call import Call
from ._private_torch import laid_out_like, layout_of, shard_of

_REHEARSED: set[tuple[Any, ...]] = set()


def check_types(call: Call) -> None:
    """Lets the engine plan one entry of each kind, on tensors of one element."""
    columns = [[x.dtype for x in call.values[a]] for a in call.lists()]
    columns += [value for form, value in zip(call.forms, call.values, strict=True) if form == "M"]
    firsts: dict[Any, int] = {}
    for position, kind in enumerate(zip(*columns, strict=True)):
        firsts.setdefault(kind, position)
    graph, forms, values, entries = call.part(list(firsts.values()))

    def miniature(form: str, value: Any) -> Any:
        if form == "L":
            return [torch.ones((1,) * x.dim(), dtype=x.dtype, device="cpu") for x in value]
        return torch.ones_like(value, device="cpu") if form in "TW" else value

    with naming_keys(entries):
        native.plan(graph.handle, *map(miniature, forms, values))


def check_placements(call: Call, positions: Sequence[int]) -> None:
    """Runs these entries through DTensor's ops on the meta device, where nothing is sent."""
    for position in positions:
        arguments = entry_of(call.forms, call.values, position)
        key = (call.graph, *map(_kind, arguments))
        if key not in _REHEARSED:
            run_entry(call.graph, [_hollow(value) for value in arguments], call.entries[position])
            _REHEARSED.add(key)


def _kind(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return type(value)
    return value.dtype, layout_of(value) if isinstance(value, DTensor) else value.shape


def _hollow(value: Any) -> Any:
    if isinstance(value, DTensor):
        return laid_out_like(value, _hollow(shard_of(value)), value.stride())
    return torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value
