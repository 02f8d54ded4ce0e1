"""A fused function's program, as text for people."""

from dataclasses import dataclass

import torch

from .._core.call import Call
from .._core.native import native
from .._core.staging import staging_of


@dataclass(frozen=True)
class Listing:
    text: str
    passes: int
    bytes_per_element: int  # read and written over all passes, for the first entry's dtypes

    def __str__(self) -> str:
        return self.text


def _staged(call: Call) -> Listing:
    """Only sweeps of the largest shape count as passes."""
    graph, (staging, rows) = call.graph, staging_of(call)
    parts = []
    for stage in staging.stages:
        if stage.graph is None:
            node = graph.nodes[stage.keeps[0]]
            parts.append(
                Listing(f"kept{stage.keeps[0]} = {node.head} {node.literal}".strip(), 0, 0)
            )
            continue
        shapes = [staging.shapes[rows[0]][node] for node in stage.takes]
        kept = [1 if shape is None else [torch.empty(shape)] for shape in shapes]
        own = listing(call.part([0]).with_graph(stage.graph, *kept))
        parts.append(own if stage.is_full_size else Listing(own.text, 0, 0))
    text = "\n".join(f"stage {at + 1}: {part}" for at, part in enumerate(parts))
    return Listing(text, sum(p.passes for p in parts), sum(p.bytes_per_element for p in parts))


def listing(call: Call) -> Listing:
    if call.graph.is_staged and call.entries:
        return _staged(call)
    graph, planned = call.graph, native.plan(call.graph.handle, *call.values)
    text, program = [f"{graph.name}({', '.join(graph.names)})"], call.program()
    if program is None:
        return Listing(f"{text[0]}\nis handed to PyTorch, as a dtype has no kernels", 0, 0)
    values, names = program.values, {}
    shown = 0

    def lines(indices: list[int]) -> list[str]:
        nonlocal shown
        found = []
        for v in indices:
            op, inputs, dtype, *_, literal = value = values[v]
            if not inputs:
                names[v] = graph.names[literal] if op == "argument" else str(literal)
            elif op == "convert" and not value.is_swept:
                names[v] = names[inputs[0]]
            else:
                names[v], shown = f"{'t' if value.is_swept else 's'}{shown}", shown + 1
                words = [names[i] for i in inputs] + [str(dtype)] * (op in ("convert", "dither"))
                found.append(f"  {names[v]} = {op}({', '.join(words)})")
        return found

    for stage in range(len(program.passes) + 1):
        scalars = lines([v for v in program.scalars if values[v].stage == stage])
        text += ["once for each entry:", *scalars] if scalars else []
        for sweep in program.passes[stage : stage + 1]:
            text += [f"pass {stage + 1}:", *lines(sweep.elements + sweep.reductions)]
    for value, _, is_output, position in sorted(program.sinks, key=lambda sink: sink[2:]):
        text.append(f"  {'return' if is_output else graph.names[position] + ' <-'} {names[value]}")

    total = sum(moved for moved, _, _ in planned)
    if planned:
        kernels, buffers = sum(p[1] for p in planned), max(p[2] for p in planned)
        text.append(
            f"{len(planned)} pass{'es' * (len(planned) > 1)}, {total} bytes per element, "
            f"{kernels} kernels, {buffers} tile buffers"
        )
    return Listing("\n".join(text), len(planned) or len(program.passes), total)
