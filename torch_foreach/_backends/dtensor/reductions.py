"""Runs a graph that reduces each entry, with one all-reduce for all reductions that are ready."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import route
from ..._core.call import NUMBER, TENSOR, Call, Outputs, interleaved
from ..._core.graph import LITERALS
from ..._ops.api import FUNCTIONS
from ..._tracing.trace import MAX_ARGUMENTS
from .rewrite import staged
from .sharding import Sharding, exchange

_ADDED_UP = ("powsum", "dot")  # any other reduction merges with itself


def order_of(call: Call, reduction: int) -> float | None:
    """A norm's order, or None unless it is one number for all entries. Other reductions have 1."""
    graph = call.graph
    if graph.nodes[reduction].head != "norm":
        return 1
    order = graph.nodes[reduction].inputs[1]
    if order in graph.arguments and call.forms[graph.arguments.index(order)] is NUMBER:
        return call.values[graph.arguments.index(order)]
    return graph.nodes[order].number if graph.nodes[order].head in LITERALS else None


def can_merge(call: Call) -> bool:
    """Whether the reductions of a whole tensor follow from those of its shards."""
    graph = call.graph
    reductions = [index for index, node in enumerate(graph.nodes) if node.reduces]
    return (
        graph.dims is None
        and len(graph.arguments) + len(graph.returns) + 3 * len(reductions) < MAX_ARGUMENTS
        and all(graph.nodes[index].head not in ("argmin", "argmax") for index in reductions)
        and all(order_of(call, index) is not None for index in reductions)
    )


def merge(head: str, order: Any, table: Tensor) -> Tensor:
    """Joins the parts of a reduction along the first dimension."""
    if head == "norm" and order != 0:
        return FUNCTIONS["norm"]([table], order, dim=0)[0]
    return FUNCTIONS["sum" if head in (*_ADDED_UP, "norm") else head]([table], dim=0)[0]


def _neutral(head: str, order: Any, dtype: torch.dtype) -> float:
    """The part of an empty shard."""
    if head in ("min", "max") and dtype != torch.bool:
        if dtype.is_floating_point:
            return math.inf if head == "min" else -math.inf
        return torch.iinfo(dtype).max if head == "min" else torch.iinfo(dtype).min
    if head == "bitwise_all" and dtype != torch.bool:
        return -1 if dtype.is_signed else torch.iinfo(dtype).max
    if head == "norm" and order < 0:
        return math.inf
    return head in ("prod", "all", "min", "bitwise_all")


class _Staged:
    """Entries of one sharding and the same dtypes, on their way through the stages."""

    def __init__(self, call: Call, sharding: Sharding, leads: list[Tensor]) -> None:
        self.original, self.sharding, self.device = call, sharding, leads[0].device
        program, shards = call.program(), call.values[call.lists(scalars=False)[0]]
        assert program is not None
        self.dtypes = tuple(program.node_types)
        self.stages, last = staged(call.graph, self.dtypes)
        cuts = sum(len(stage.cuts) for stage in self.stages)
        self.call = call.with_graph(last, [lead.numel() for lead in leads], *[0] * cuts)
        self.filled = [position for position, shard in enumerate(shards) if shard.numel() > 0]

    def parts(self, stage: int) -> list[Tensor]:
        """For each cut of the stage, this rank's part for each entry."""
        graph, cuts = self.stages[stage]
        found = route.run(self.call.part(self.filled).with_graph(graph)) if self.filled else None
        columns = []
        for k, cut in enumerate(cuts):
            dtype = self.dtypes[cut.source]
            dtype = torch.float64 if dtype.is_floating_point else dtype
            neutral = _neutral(cut.head, order_of(self.original, cut.source), dtype)
            column = [torch.full((), neutral, dtype=dtype, device=self.device)]
            column *= len(self.call.entries)
            for position, part in zip(self.filled, found[k] if found else (), strict=True):
                column[position] = part
            columns.append(torch.stack(column))
        return columns

    def receive(self, stage: int, tables: Sequence[Tensor]) -> None:
        forms, values = list(self.call.forms), list(self.call.values)
        for cut, table in zip(self.stages[stage].cuts, tables, strict=True):
            forms[cut.argument] = TENSOR
            values[cut.argument] = merge(cut.head, order_of(self.original, cut.source), table)
        self.call = self.call._replace(forms=tuple(forms), values=values)


def run(call: Call, leads: list[Tensor], shardings: list[Sharding]) -> Outputs:
    """On shards. No entry may read what another writes: all reduce before any writes."""
    dtypes = zip(*([x.dtype for x in call.values[a]] for a in call.lists()), strict=True)
    alike: dict[Any, list[int]] = {}
    unsplit = []
    for position, (lead, sharding, key) in enumerate(zip(leads, shardings, dtypes, strict=True)):
        if sharding.dims and lead.numel() > 0:
            alike.setdefault((sharding, key), []).append(position)
        else:
            unsplit.append(position)
    batches = [
        _Staged(call.part(positions), sharding, [leads[p] for p in positions])
        for (sharding, _), positions in alike.items()
    ]
    for stage in range(len(batches[0].stages) if batches else 0):
        parts = [(batch.sharding, part) for batch in batches for part in batch.parts(stage)]
        tables = iter(exchange(parts))
        for batch in batches:
            batch.receive(stage, [next(tables) for _ in batch.stages[stage].cuts])
    results = [(unsplit, route.run(call.part(unsplit)))] if unsplit else []
    results += zip(alike.values(), [route.run(batch.call) for batch in batches], strict=True)
    return interleaved(results)
