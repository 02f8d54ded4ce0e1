"""Turns a graph over whole tensors into graphs over shards."""

from typing import NamedTuple

import torch

from ..._core.graph import Graph, Node, per_graph, reachable
from ..._core.rewrite import Rewrite
from ..._core.table import OPS


@per_graph
def salted(graph: Graph) -> Graph:
    """The graph with one more argument, an integer that changes all of its noise."""
    new = Rewrite(graph)
    salt = new.add("scalar", literal="shard")

    def replace(index: int, node: Node) -> int | None:
        if not node.draws:
            return None
        *first, key, like = node.inputs
        return new.add(node.head, *first, new.add("bitwise_xor", key, salt), like)

    return new.copy(replace).result()


class Cut(NamedTuple):
    """A reduction that each rank starts on its shard, and that comes back as a scalar argument."""

    head: str
    source: int  # the node of the original graph
    argument: int


class Stage(NamedTuple):
    graph: Graph  # it returns this shard's part of each cut
    cuts: list[Cut]


class _Cutter(Rewrite):
    def __init__(self, graph: Graph, dtypes: tuple[torch.dtype, ...]) -> None:
        super().__init__(graph)
        self.dtypes = dtypes
        self.count = self.add("scalar", literal="numel")
        self.pending: list[tuple[Cut, int, int]] = []  # with the nodes of its part and its result

    def cut(self, source: int, head: str, *inputs: int, is_float: bool = True) -> int:
        count = OPS[head].operands
        part = self.add(head, *(self.add("widen", i) for i in inputs[:count]), *inputs[count:])
        part = self.add("to", part, literal="float64") if is_float else part
        cut = Cut(head, source, len(self.graph.arguments) + 1 + len(self.pending))
        self.pending.append((cut, part, self.add("scalar", literal=head)))
        return self.pending[-1][2]

    def replace(self, index: int, node: Node) -> int | None:
        if not node.reduces:
            return None
        dtype, inputs = self.dtypes[index], node.inputs
        if node.head == "mean":
            result = self.add("div", self.cut(index, "sum", inputs[0]), self.count)
        elif node.head == "var":
            zero, one, two = map(self.number, range(3))
            x = self.add("to", inputs[0], literal="float64")
            mean = self.add("div", self.cut(index, "sum", x), self.count)
            squares = self.cut(index, "powsum", self.add("sub", x, mean, one), two)
            freedom = self.add("clamp_min", self.add("sub", self.count, inputs[1], one), zero)
            result = self.add("div", squares, freedom)
        else:
            result = self.cut(index, node.head, *inputs, is_float=dtype.is_floating_point)
        # It promotes as the reduction did, and is rounded no earlier than that would have been.
        model = self.add("to", self.number(0), literal=str(dtype).removeprefix("torch."))
        return self.add("assign" if dtype.is_floating_point else "as", result, model)


@per_graph
def staged(graph: Graph, dtypes: tuple[torch.dtype, ...]) -> tuple[list[Stage], Graph]:
    """Stages that need only earlier stages' results, and the graph that is left without reductions.

    `dtypes` are those of its nodes. All these graphs take the same arguments: the original
    ones, the whole tensor's number of elements, and the result of each cut.
    """
    cutter = _Cutter(graph, dtypes)
    last = cutter.copy(cutter.replace).result()
    stages, pending = [], cutter.pending
    while pending:
        unknown = {result for _, _, result in pending}
        ready = [item for item in pending if unknown.isdisjoint(reachable(cutter.nodes, [item[1]]))]
        pending = [item for item in pending if item not in ready]
        stages.append(Stage(cutter.finish(part for _, part, _ in ready), [c for c, _, _ in ready]))
    return stages, last
