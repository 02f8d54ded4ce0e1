"""A fused function's program, as text for people."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._adjoint import per_element
from ._arguments import form_of
from ._graph import NUMBERS, ROLES, Graph, reachable
from ._native import native


@dataclass(frozen=True)
class Listing:
    text: str
    passes: int
    bytes_per_element: int  # read and written over all passes, for the first entry's dtypes

    def __str__(self) -> str:
        return self.text


def listing(graph: Graph, values: Sequence[Any]) -> Listing:
    planned = native.plan(graph.handle, *values)
    elementwise = per_element(graph, "".join(map(form_of, values)))
    names: list[str] = []
    stages: list[int] = []
    lines: dict[int, str] = {}
    for index, node in enumerate(graph.nodes):
        stages.append(max((stages[i] for i in node.reads), default=0) + node.reduces)
        if node.head in (*ROLES, *NUMBERS) or node.head == "assign":
            names.append(names[node.inputs[0]] if node.inputs else node.literal)
            continue
        names.append(f"{'t' if elementwise[index] else 's'}{len(lines)}")
        operands = ", ".join(filter(None, [*(names[i] for i in node.inputs), node.literal]))
        lines[index] = f"  {names[index]} = {node.head}({operands})"

    sinks = [(f"  {names[graph.arguments[a]]} <- {names[n]}", n) for a, n in graph.writes.items()]
    sinks += [(f"  return {names[node]}", node) for node in graph.returns]
    swept = [node for _, node in sinks if elementwise[node]]
    passes = max([*stages, *(stages[node] + 1 for node in swept)])
    text = [f"{graph.name}({', '.join(names[node] for node in graph.arguments)})"]
    for stage in range(passes + 1):
        scalars = [
            line
            for i, line in lines.items()
            if stages[i] == stage and not elementwise[i] and not graph.nodes[i].reduces
        ]
        text += ["once for each entry:", *scalars] if scalars else []
        if stage < passes:
            roots = [i for i, n in enumerate(graph.nodes) if n.reduces and stages[i] == stage + 1]
            text.append(f"pass {stage + 1}:")
            needed = _swept(graph, elementwise, roots + (swept if stage == passes - 1 else []))
            text += [line for i, line in lines.items() if i in needed]
    text += [line for line, _ in sinks]

    total = sum(moved for moved, _, _ in planned)
    if planned:
        kernels, buffers = sum(p[1] for p in planned), max(p[2] for p in planned)
        text.append(
            f"{len(planned)} pass{'es' * (len(planned) > 1)}, {total} bytes per element, "
            f"{kernels} kernels, {buffers} tile buffers"
        )
    return Listing("\n".join(text), len(planned) or passes, total)


def _swept(graph: Graph, elementwise: list[bool], roots: list[int]) -> set[int]:
    """What one pass computes for these roots: the scalars that they use come from earlier."""
    cut = [
        node if elementwise[i] or i in roots else node._replace(inputs=())
        for i, node in enumerate(graph.nodes)
    ]
    return {i for i in reachable(cut, roots, values_only=True) if elementwise[i] or i in roots}
