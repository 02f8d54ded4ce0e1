"""Graphs as Python data. csrc/plan/graph.h defines their text."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ._native import native
from ._table import OPS, REDUCTION

ROLES = ("list", "operand", "scalar", "out")
NUMBERS = ("int", "float", "bool")
ATTRIBUTES = ("dims", "keepdim", "stack", "total", "format")


class Node(NamedTuple):
    head: str
    inputs: tuple[int, ...] = ()
    literal: str = ""  # an argument's name, a number, or a dtype

    @property
    def reduces(self) -> bool:
        return self.head in OPS and OPS[self.head].kind == REDUCTION

    @property
    def reads(self) -> tuple[int, ...]:
        """The inputs whose values matter. The others only lend a dtype or a shape."""
        if self.head in ("highest", "lowest"):
            return ()
        return self.inputs if self.head in OPS else self.inputs[: 2 if self.head == "dither" else 1]

    @property
    def shaping(self) -> tuple[int, ...]:
        """The inputs that broadcast to its shape."""
        return () if self.reduces else self.inputs if self.head in ("like", "noise") else self.reads

    @property
    def number(self) -> bool | int | float:
        if self.head == "float":
            return float(self.literal)
        return int(self.literal) if self.head == "int" else self.literal != "0"


@dataclass(eq=False)
class Graph:
    """Get one from `load`, which gives the same object for the same text."""

    text: str
    handle: object
    name: str = "fused"
    nodes: list[Node] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)  # their nodes
    returns: list[int] = field(default_factory=list)
    writes: dict[int, int] = field(default_factory=dict)  # argument -> node
    attributes: dict[str, list[str]] = field(default_factory=dict)

    def role(self, argument: int) -> str:
        return self.nodes[self.arguments[argument]].head

    def label(self, argument: int, entry: int) -> str:
        return f"foreach.{self.name}: {self.nodes[self.arguments[argument]].literal}[{entry}]"

    @property
    def gathers(self) -> bool:
        return "stack" in self.attributes or "total" in self.attributes

    @property
    def dims(self) -> list[int] | None:
        return [int(dim) for dim in self.attributes["dims"]] if "dims" in self.attributes else None

    @functools.cached_property
    def read(self) -> set[int]:
        """The arguments whose values matter."""
        live = reachable(self.nodes, [*self.returns, *self.writes.values()], values_only=True)
        return {a for a, node in enumerate(self.arguments) if node in live}

    @functools.cached_property
    def used(self) -> set[int]:
        """The arguments that matter at all, if only for their dtype or shape."""
        live = reachable(self.nodes, [*self.returns, *self.writes.values()])
        return {a for a, node in enumerate(self.arguments) if node in live or a in self.writes}


@functools.cache
def load(text: str) -> Graph:
    graph = Graph(text, native.graph(text))  # the engine refuses malformed text
    for statement in text.split(";"):
        if not statement.strip():
            continue
        head, *words = statement.split()
        if head == "name":
            graph.name = words[0]
        elif head in ATTRIBUTES:
            graph.attributes[head] = words
        elif head == "return":
            graph.returns.append(int(words[0]))
        elif head == "write":
            graph.writes[graph.arguments.index(int(words[1]))] = int(words[0])
        else:
            if head in ROLES:
                graph.arguments.append(len(graph.nodes))
            literal = words.pop(0) if head in (*ROLES, *NUMBERS, "to") else ""
            graph.nodes.append(Node(head, tuple(map(int, words)), literal))
    return graph


def reachable(nodes: Sequence[Node], roots: Iterable[int], values_only: bool = False) -> set[int]:
    live = set(roots)
    for index in reversed(range(len(nodes))):
        if index in live:
            live.update(nodes[index].reads if values_only else nodes[index].inputs)
    return live


class Builder:
    """Collects nodes, merging those that repeat, and writes out the ones that matter."""

    def __init__(self, name: str, nodes: Iterable[Node] = ()) -> None:
        self.name = name
        self.nodes = list(nodes)
        # If set, a function that is traced rounds stochastically, with the next of these each time.
        self.rounding_keys: Iterator[int] | None = None
        self._known = {node: index for index, node in enumerate(self.nodes)}

    def add(self, head: str, *inputs: int, literal: str = "") -> int:
        node = Node(head, inputs, literal)
        if head in ROLES or node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
        return self._known[node]

    def number(self, value: bool | int | float) -> int:
        if isinstance(value, float):
            return self.add("float", literal=float.__repr__(value))
        return self.add("bool" if isinstance(value, bool) else "int", literal=str(int(value)))

    def finish(
        self,
        returns: Iterable[int] = (),
        writes: Iterable[tuple[int, int]] = (),
        attributes: dict[str, list[str]] | None = None,
    ) -> Graph:
        """`writes` pairs a value with the node of an argument. Every argument is kept."""
        sinks = [("return", (node,)) for node in returns] + [("write", pair) for pair in writes]
        live = reachable(self.nodes, (node for _, nodes in sinks for node in nodes))
        position: dict[int, str] = {}
        statements = [["name", self.name]]
        for index, node in enumerate(self.nodes):
            if index in live or node.head in ROLES:
                statements.append([node.head, node.literal, *(position[i] for i in node.inputs)])
                position[index] = str(len(position))
        statements += ([head, *(position[i] for i in nodes)] for head, nodes in sinks)
        statements += ([head, *words] for head, words in (attributes or {}).items())
        return load("; ".join(" ".join(filter(None, words)) for words in statements))


@functools.cache
def as_returning(graph: Graph) -> Graph:
    """The graph with each write turned into one more output, in its destination's dtype."""
    builder = Builder(graph.name, graph.nodes)
    written = [builder.add("like", node, graph.arguments[a]) for a, node in graph.writes.items()]
    return builder.finish([*graph.returns, *written], (), graph.attributes)


@functools.cache
def only(graph: Graph, writes: bool) -> Graph:
    """The graph with its writes alone, or its outputs alone."""
    builder = Builder(graph.name, graph.nodes)
    if writes:
        return builder.finish((), [(node, graph.arguments[a]) for a, node in graph.writes.items()])
    return builder.finish(graph.returns, (), graph.attributes)
