"""A call, or some of its entries."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._arguments import naming_keys, select
from .._graph import Graph
from .._route import Outputs, run
from ._private_torch import is_traced, shard_of
from ._sharding import local


class Call(NamedTuple):
    graph: Graph
    forms: str
    values: list[Any]
    entries: list[int]  # their positions in the caller's lists, for error messages

    @property
    def is_traced(self) -> bool:
        return is_traced(self.values[self.forms.index("L")][0])

    def lists(self, scalars: bool | None = None) -> list[int]:
        """The arguments that matter and are lists: of scalars, of other tensors, or either."""
        return _lists(self.graph, self.forms, scalars)

    def row(self, position: int) -> dict[int, Tensor]:
        return {a: self.values[a][position] for a in self.lists()}

    def part(self, positions: Sequence[int]) -> "Call":
        """The entries at these positions, which must ascend."""
        if len(positions) == len(self.entries):
            return self
        values = select(self.forms, self.values, positions)
        return Call(self.graph, self.forms, values, [self.entries[p] for p in positions])

    def with_rows(self, rows: dict[int, dict[int, Tensor]]) -> "Call":
        values = [list(v) if f == "L" else v for f, v in zip(self.forms, self.values, strict=True)]
        for position, row in rows.items():
            for a, x in row.items():
                values[a][position] = x
        return self._replace(values=values)

    def with_graph(self, graph: Graph, forms: str = "", values: Iterable[Any] = ()) -> "Call":
        """A call of another graph, which takes these further arguments."""
        return Call(graph, self.forms + forms, [*self.values, *values], self.entries)

    def on_shards(self) -> "Call":
        pairs = zip(self.forms, self.values, strict=True)
        return self._replace(values=[_shards(v) if form == "L" else v for form, v in pairs])

    def run(self) -> Outputs:
        with naming_keys(self.entries):
            return run(self.graph, self.forms, self.values)


@functools.cache
def _lists(graph: Graph, forms: str, scalars: bool | None) -> list[int]:
    lists = [a for a in sorted(graph.used) if forms[a] == "L"]
    return [a for a in lists if scalars in (None, graph.role(a) == "scalar")]


def _shards(tensors: Sequence[Tensor]) -> list[Tensor]:
    try:
        return list(map(shard_of, tensors))
    except AttributeError:
        return list(tensors if set(map(type, tensors)) == {Tensor} else map(local, tensors))


def interleave(call: Call, parts: Iterable[tuple[Sequence[int], Outputs]]) -> Outputs:
    """The outputs of a call, from those of its parts and their positions."""
    outputs: list[list[Any]] = [[None] * len(call.entries) for _ in call.graph.returns]
    for positions, results in parts:
        for output, tensors in zip(outputs, results, strict=True):
            for position, tensor in zip(positions, tensors, strict=True):
                output[position] = tensor
    return list(outputs)
