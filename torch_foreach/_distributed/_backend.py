"""Sends each entry of a call with DTensors to its local shards, or through DTensor's own ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import entry_count
from .._graph import Graph
from .._loop import IN_ORDER
from .._route import Outputs
from . import _fallback, _reductions, _rehearsal, _shards, _totals
from ._call import Call, interleave
from ._matching import aligned, leads_of, shares_memory, target_of
from ._rewrite import has_reductions
from ._sharding import shardings_of, whole
from ._totals import stack

__all__ = ["gather", "hand_over", "stack"]

Leads = list[Tensor | None]


def _call(graph: Graph, forms: str, values: list[Any]) -> Call:
    """With scalars that serve all entries as ordinary tensors, which suit any mesh."""
    values = [whole(v) if form in "TW" else v for form, v in zip(forms, values, strict=True)]
    return Call(graph, forms, values, list(range(entry_count(forms, values))))


def _missing(leads: Leads) -> list[int]:
    return [position for position, lead in enumerate(leads) if lead is None]


def _with_aligned(call: Call, leads: Leads) -> tuple[Call, Leads]:
    rows = {position: aligned(call.graph, call.row(position)) for position in _missing(leads)}
    if not rows:
        return call, leads
    call = call.with_rows(rows)
    return call, leads_of(call)


def hand_over(
    graph: Graph, forms: str, values: list[Any], entries: list[int]
) -> Callable[[int, int], Outputs]:
    """As `_host.hand_over`."""
    call = _call(graph, forms, values)
    leads = leads_of(call)
    unmatched = _missing(leads)
    # The engine checks all that it is given before it writes, which is enough if that is all.
    is_one_step = len(entries) == len(leads) and not unmatched and not has_reductions(graph)
    if graph.writes and not is_one_step and not call.is_traced:
        _rehearsal.check_types(call)
        foreign = [p for p in unmatched if target_of(graph, call.row(p)) is None]
        _rehearsal.check_placements(call, foreign)

    def run_stretch(first: int, last: int) -> Outputs:
        stretch = entries[first:last]
        part = call.part(stretch)
        with torch.no_grad():  # a shard may require grad though its DTensor does not
            outputs = _run(part, [leads[p] for p in stretch])
        for argument in graph.writes:  # the engine has seen only the shards
            torch.autograd.graph.increment_version(part.values[argument])
        return outputs

    return run_stretch


def _run(call: Call, leads: Leads) -> Outputs:
    graph = call.graph
    # Redistributing and reducing read all entries before any is written.
    if graph.writes and (has_reductions(graph) or _missing(leads)) and shares_memory(call):
        if len(leads) > 1:
            singles = [([p], _run(call.part([p]), [lead])) for p, lead in enumerate(leads)]
            return interleave(call, singles)
        if graph in IN_ORDER:
            return _fallback.loop(call)
    call, leads = _with_aligned(call, leads)
    leads = _within_reach(call, leads)
    matched = {position: lead for position, lead in enumerate(leads) if lead is not None}
    if len(matched) == len(leads):
        return _shards.run(call, list(matched.values()))
    foreign = _missing(leads)
    parts = [(foreign, _fallback.run(call.part(foreign)))]
    if matched:
        parts.append((list(matched), _shards.run(call.part(list(matched)), [*matched.values()])))
    return interleave(call, parts)


def _within_reach(call: Call, leads: Leads) -> Leads:
    """Without the entries whose results do not follow from the shards that are here."""
    reduces = has_reductions(call.graph)
    if not reduces and not call.graph.returns:
        return leads
    merges = not reduces or _reductions.can_merge(call)
    complexes = {
        position
        for a in (call.lists() if reduces else ())
        for position, x in enumerate(call.values[a])
        if x.dtype.is_complex
    }
    return [
        lead
        if sharding.is_here and (not sharding.dims or (merges and p not in complexes))
        else None
        for p, (lead, sharding) in enumerate(zip(leads, shardings_of(leads), strict=True))
    ]


def gather(graph: Graph, forms: str, values: list[Any]) -> Tensor | None:
    """A total over the list, unless it needs a gradient or each entry's own result."""
    call = _call(graph, forms, values)
    if "total" not in graph.attributes or not _reductions.can_merge(call):
        return None
    if torch.is_grad_enabled() and any(x.requires_grad for a in call.lists() for x in values[a]):
        return None
    with torch.no_grad():
        call, leads = _with_aligned(call, leads_of(call))
        matched = [lead for lead in leads if lead is not None]
        return _totals.total(call, matched) if len(matched) == len(leads) else None
