"""Turns a graph over whole tensors into graphs over shards."""

import functools
from typing import NamedTuple

import torch

from .._graph import NUMBERS, ROLES, Builder, Graph, Node, reachable
from .._table import OPS

_KEY = {"noise": 0, "dither": 1}  # the position of the key among a node's inputs
_SCALED = {"add": 1, "sub": 1, "addcmul": 1, "addcdiv": 1, "exp": 0}  # and of the scaled operand


@functools.cache
def has_noise(graph: Graph) -> bool:
    return any(node.head in _KEY for node in graph.nodes)


@functools.cache
def has_reductions(graph: Graph) -> bool:
    return any(node.reduces for node in graph.nodes)


class _Rewriter(Builder):
    """Copies a graph. Its own arguments come first, so that new ones follow them all."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.name, (graph.nodes[node] for node in graph.arguments))
        self.graph = graph
        self.moved = {node: argument for argument, node in enumerate(graph.arguments)}

    def replace(self, index: int, node: Node, inputs: list[int]) -> int:
        return self.add(node.head, *inputs, literal=node.literal)

    def rewrite(self) -> Graph:
        graph, moved = self.graph, self.moved
        for index, node in enumerate(graph.nodes):
            if node.head not in ROLES:
                moved[index] = self.replace(index, node, [moved[i] for i in node.inputs])
        writes = [(moved[node], argument) for argument, node in graph.writes.items()]
        return self.finish([moved[node] for node in graph.returns], writes, graph.attributes)


class _Salter(_Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.salt = self.add("scalar", literal="shard")

    def replace(self, index: int, node: Node, inputs: list[int]) -> int:
        if node.head in _KEY:
            inputs[_KEY[node.head]] = self.add("bitwise_xor", inputs[_KEY[node.head]], self.salt)
        return super().replace(index, node, inputs)


@functools.cache
def salted(graph: Graph) -> Graph:
    """The graph with one more argument, an integer that changes all of its noise."""
    return _Salter(graph).rewrite()


class _Unscaler(_Rewriter):
    def replace(self, index: int, node: Node, inputs: list[int]) -> int:
        if node.head in _SCALED and self.nodes[inputs[-1]].head not in NUMBERS:
            k = _SCALED[node.head]
            inputs[k], inputs[-1] = self.add("mul", inputs[k], inputs[-1]), self.number(1)
        return super().replace(index, node, inputs)


@functools.cache
def unscaled(graph: Graph) -> Graph:
    """The graph with `alpha` and its like as products. PyTorch's ops take those as numbers only."""
    return _Unscaler(graph).rewrite()


class Cut(NamedTuple):
    """A reduction that each rank starts on its shard, and that comes back as a scalar argument."""

    head: str
    source: int  # the node of the original graph
    argument: int


class Stage(NamedTuple):
    graph: Graph  # it returns this shard's part of each cut
    cuts: list[Cut]


class _Cutter(_Rewriter):
    def __init__(self, graph: Graph, dtypes: tuple[torch.dtype, ...]) -> None:
        super().__init__(graph)
        self.dtypes = iter(dtypes)
        self.count = self.add("scalar", literal="numel")
        self.pending: list[tuple[Cut, int, int]] = []  # with the nodes of its part and its result

    def cut(self, source: int, head: str, *inputs: int, is_float: bool = True) -> int:
        count = OPS[head].operands
        part = self.add(head, *(self.add("widen", i) for i in inputs[:count]), *inputs[count:])
        part = self.add("to", part, literal="float64") if is_float else part
        cut = Cut(head, source, len(self.graph.arguments) + 1 + len(self.pending))
        self.pending.append((cut, part, self.add("scalar", literal=head)))
        return self.pending[-1][2]

    def replace(self, index: int, node: Node, inputs: list[int]) -> int:
        if not node.reduces:
            return super().replace(index, node, inputs)
        dtype = next(self.dtypes)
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


@functools.cache
def staged(graph: Graph, dtypes: tuple[torch.dtype, ...]) -> tuple[list[Stage], Graph]:
    """Stages that need only earlier stages' results, and the graph that is left without reductions.

    `dtypes` are those of the reductions. All these graphs take the same arguments: the original
    ones, the whole tensor's number of elements, and the result of each cut.
    """
    cutter = _Cutter(graph, dtypes)
    last = cutter.rewrite()
    stages, pending = [], cutter.pending
    while pending:
        unknown = {result for _, _, result in pending}
        ready = [item for item in pending if unknown.isdisjoint(reachable(cutter.nodes, [item[1]]))]
        pending = [item for item in pending if item not in ready]
        stages.append(Stage(cutter.finish(part for _, part, _ in ready), [c for c, _, _ in ready]))
    return stages, last
