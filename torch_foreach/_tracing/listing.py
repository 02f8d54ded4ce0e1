"""A fused function's program, as text for people."""

from dataclasses import dataclass

from .._core.call import Call
from .._core.native import native


@dataclass(frozen=True)
class Listing:
    text: str
    passes: int
    bytes_per_element: int  # read and written over all passes, for the first entry's dtypes

    def __str__(self) -> str:
        return self.text


def listing(call: Call) -> Listing:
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
