"""Differentiates a graph into another graph, backward or forward, with the derivative table."""

import math
from typing import NamedTuple

import torch

from .._core.call import LIST, NUMERIC, Forms
from .._core.graph import LITERALS, ROLES, Graph, Node, per_graph, reachable
from .._core.rewrite import Rewrite
from .._tracing.symbol import Symbol, apply
from .derivatives import RULES


class Derived(NamedTuple):
    """Its graph takes the original arguments, the original outputs, and then the seeds."""

    graph: Graph | None
    results: tuple[int, ...]  # the argument, or in forward mode the output, behind each result
    unchanged: dict[int, int]  # results that are just a seed, with that seed's position


class _Simplifier(Rewrite):
    def add(self, head: str, *inputs: int, literal: str = "") -> int:
        if head == "mul":
            for factor, other in (inputs, inputs[::-1]):
                if self.nodes[factor] == Node("int", (), "1"):
                    return other
        return super().add(head, *inputs, literal=literal)


@per_graph
def with_numbers(graph: Graph, numbers: tuple[tuple[int, float], ...]) -> Graph:
    """The graph with these scalar arguments fixed, which lets its derivative take shortcuts."""
    new = Rewrite(graph)
    for a, number in numbers:
        new.moved[graph.arguments[a]] = new.number(int(number) if math.isfinite(number) else number)
    return new.copy().result()


def per_element(graph: Graph, forms: Forms) -> list[bool]:
    """For each node, whether it has a value for each element, and not one for the whole entry."""
    lists = {
        n for a, n in enumerate(graph.arguments) if forms[a] is LIST and graph.role(a) != "scalar"
    }
    flags: list[bool] = []
    for index, node in enumerate(graph.nodes):
        if node.reduces:
            flags.append(graph.dims is not None)
        else:
            flags.append(index in lists or any(flags[i] for i in node.shaping))
    return flags


@per_graph
def _active(graph: Graph, wanted: frozenset[int]) -> set[int]:
    """The nodes that depend differentiably on these arguments."""
    active = {graph.arguments[a] for a in wanted}
    for index, node in enumerate(graph.nodes):
        smooth = node.head != "to" or getattr(torch, node.literal).is_floating_point
        if smooth and node.head in RULES and active.intersection(node.reads):
            active.add(index)
    return active


def reached(graph: Graph, wanted: frozenset[int]) -> set[int]:
    """The outputs that depend differentiably on these arguments."""
    return {k for k, node in enumerate(graph.returns) if node in _active(graph, wanted)}


def shaped_by(graph: Graph, node: int) -> set[int]:
    """The arguments that broadcast to the shape of a node."""
    found = {node}
    for index in reversed(range(node + 1)):
        if index in found:
            found.update(graph.nodes[index].shaping)
    return {a for a, argument in enumerate(graph.arguments) if argument in found}


# Note [Finding the maximum again]
# Its derivative looks for the elements that equal it, so both must have been rounded alike. The
# kernels and PyTorch's ops round a formula differently, and an output is rounded once more. So the
# maximum of a formula is computed again beside it, and a staged call stores the formula's values.
def _may_be_saved(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    if graph.selects(index):
        return graph.nodes[node.inputs[0]].head in ROLES
    return node.head not in LITERALS


class _Differentiation:
    def __init__(self, graph: Graph, forms: Forms, wanted: frozenset[int]) -> None:
        new = self.builder = _Simplifier(graph)
        new.name, self.elementwise = graph.name + "_backward", per_element(graph, forms)
        # Any argument may be a scalar here, so that a number can stand in for one that is unused.
        new.nodes = [node._replace(head=node.head.replace("list", "operand")) for node in new.nodes]
        # Rules read an output where it was saved, and do not compute it again.
        saved = {node: self.declare("result", node).node for node in graph.returns}
        new.copy(lambda index, node: saved.get(index) if _may_be_saved(graph, index) else None)
        self.graph, self.values = graph, {i: Symbol(new, node) for i, node in new.moved.items()}
        self.active = _active(graph, wanted)

    def declare(self, name: str, like: int) -> Symbol:
        role = "operand" if self.elementwise[like] else "scalar"
        return Symbol(self.builder, self.builder.add(role, literal=name))

    def pull(self, index: int, seed: Symbol) -> list[tuple[int, int, Symbol]]:
        """For each active input of a node: its position, its node, and what the rule gives it."""
        node = self.graph.nodes[index]
        terms = RULES[node.head](seed, self.values[index], *(self.values[i] for i in node.inputs))
        pairs = enumerate(zip(node.inputs, terms, strict=False))
        return [(k, i, term) for k, (i, term) in pairs if term is not None and i in self.active]

    def finish(self, results: dict[int, Symbol]) -> Derived:
        arguments = [i for i, node in enumerate(self.builder.nodes) if node.head in ROLES]
        unchanged = {k: arguments.index(s.node) for k, s in results.items() if s.node in arguments}
        computed = {k: symbol.node for k, symbol in results.items() if k not in unchanged}
        graph = self.builder.finish(computed.values()) if computed else None
        return Derived(graph, tuple(computed), unchanged)


def _accumulate(totals: dict[int, Symbol], node: int, term: Symbol) -> None:
    totals[node] = totals[node] + term if node in totals else term


@per_graph
def backward(graph: Graph, forms: Forms, wanted: frozenset[int], seeded: frozenset[int]) -> Derived:
    """Gradients of the `wanted` arguments, from those of the `seeded` outputs.

    There is a seed for every output. A gradient keeps the shape that its argument was broadcast
    to; autograd sums it down.
    """
    work = _Differentiation(graph, forms, wanted)
    adjoints: dict[int, Symbol] = {}
    for output, node in enumerate(graph.returns):
        seed = work.declare("grad", node)
        if output in seeded and node in work.active:
            _accumulate(adjoints, node, seed)
    for index in reversed(range(len(graph.nodes))):
        if index not in adjoints or graph.nodes[index].head in ROLES:
            continue
        for _, source, term in work.pull(index, adjoints[index]):
            if work.elementwise[index] and not work.elementwise[source]:
                term = apply("sum", term.emit("widen", term))
            _accumulate(adjoints, source, term)
    found = (a for a in sorted(wanted) if graph.arguments[a] in adjoints)
    return work.finish({a: adjoints[graph.arguments[a]] for a in found})


def tensors_in(forms: Forms) -> frozenset[int]:
    return frozenset(a for a, form in enumerate(forms) if form not in NUMERIC)


def whole_backward(graph: Graph, forms: Forms) -> Derived:
    """The largest that a call with these forms can need."""
    return backward(graph, forms, tensors_in(forms), frozenset(range(len(graph.returns))))


@per_graph
def forward(graph: Graph, forms: Forms, wanted: frozenset[int]) -> Derived:
    """Tangents of the outputs, from those of the `wanted` arguments. Every argument has a seed."""
    work = _Differentiation(graph, forms, wanted)
    seeds = {node: work.declare("tangent", node) for node in graph.arguments}
    tangents = {node: seed for node, seed in seeds.items() if node in work.active}
    for index in sorted(work.active & reachable(graph.nodes, graph.returns) - set(seeds)):
        node, value = graph.nodes[index], work.values[index]
        if node.reduces:
            one = value.emit("as", 1, value)
            terms = [apply("sum", slope * tangents[i]) for _, i, slope in work.pull(index, one)]
        else:
            terms = [
                term
                for k, source in enumerate(node.inputs)
                if source in tangents
                for position, _, term in work.pull(index, tangents[source])
                if position == k
            ]
        for term in terms:
            _accumulate(tangents, index, term if node.reduces else value.like(term))
    found = ((k, node) for k, node in enumerate(graph.returns) if node in tangents)
    return work.finish(
        {k: work.values[node].emit("as", tangents[node], work.values[node]) for k, node in found}
    )


@per_graph
def split_reductions(graph: Graph, dims: tuple[int, ...]) -> tuple[list[Graph], Graph]:
    """Gives each reduction a graph of its own, over `dims`, for a rule of such a reduction.

    Each of those graphs, and the last, takes the results of the earlier ones as further arguments.
    """
    new, steps = Rewrite(graph), []

    def cut(index: int, node: Node) -> int | None:
        if not node.reduces:
            return None
        over = {"dims": list(map(str, dims)), "keepdim": []}
        steps.append(new.finish([new.add_node(node)], (), over))
        return new.add("operand", literal="reduced")

    return steps, new.copy(cut).result()
