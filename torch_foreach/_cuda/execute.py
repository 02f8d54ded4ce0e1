"""Runs the CUDA entries of a call: batch by batch, and within a batch pass by pass."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import entry_count
from .._graph import Graph, Node
from .._loop import loop
from .._native import native
from .._private_torch import in_forward_mode, in_func_transform
from .._route import Outputs
from .._table import OPS
from . import PLAIN_TYPES, chain, list_ops
from .batches import Batch, Layout, divide
from .dtypes import Place, compute_type
from .program import Program, lower
from .scalars import Scalars


def run(
    graph: Graph, forms: str, values: Sequence[Any], entries: list[int], generates: bool
) -> Outputs:
    if _needs_the_loop(graph, values):
        return loop(graph, forms, values, entries)
    forms, values = _with_numbers(forms, values)
    outputs: list[dict[int, Tensor]] = [{} for _ in graph.returns]
    for part in _checked_parts(graph, forms, values, entries):
        members = part.entries if isinstance(part, Batch) else part
        if isinstance(part, Batch) and (program := _program(graph, part)):
            results = _run_batch(graph, program, part, generates)
        else:
            results = loop(graph, forms, values, members)
        for output, tensors in zip(outputs, results, strict=True):
            output.update(zip(members, tensors, strict=True))
    return [[output[entry] for entry in entries] for output in outputs]


def gather(graph: Graph, forms: str, values: Sequence[Any], generates: bool) -> Tensor | None:
    """Joins the entries' results while they are in 64 bits, and so rounds only once."""
    forms, values = _with_numbers(forms, values)
    name, is_total = graph.nodes[graph.returns[0]].head, "total" in graph.attributes
    entries = list(range(entry_count(forms, values)))
    if is_total and name == "norm":
        # A norm of nothing may be an error, though it adds nothing to the total.
        entries = [e for e in entries if values[0][e].numel()] if forms == "LN" else []
    if not entries or _needs_the_loop(graph, values):
        return None
    work = []
    for part in _checked_parts(graph, forms, values, entries):
        if not isinstance(part, Batch) or not (program := _program(graph, part)):
            return None
        work.append((program, part))
    if not is_total and len(work) > 1:
        return None

    device, columns, dtypes = values[0][0].device, [], []
    for program, batch in work:
        scalars, (sink,) = Scalars(program.steps, batch), program.sinks
        _run_passes(program, batch, scalars, generates)
        columns.append(scalars[sink.step].to(device))
        dtypes.append(compute_type(sink.dtype) if is_total else sink.dtype)
    joined = torch.cat(columns) if len(columns) > 1 else columns[0]
    if is_total and name == "norm" and values[1] != 0:
        # The square of a float32 norm is far from the limits of float64.
        is_safe = values[1] == 2 and torch.float64 not in dtypes
        joined = (
            torch.linalg.vector_norm(joined) if is_safe else chain.norms([joined], values[1])[0]
        )
    elif is_total:
        joined = joined.all() if name == "all" else joined.sum()
    return joined.to(functools.reduce(torch.promote_types, dtypes))


def _run_batch(graph: Graph, program: Program, batch: Batch, generates: bool) -> Outputs:
    results = _as_one_list_op(graph, program, batch)
    if results is None:
        scalars = Scalars(program.steps, batch)
        swept = _run_passes(program, batch, scalars, generates and not _only_copies(graph))
        results = _deliver(program, batch, scalars, swept)
    torch.autograd.graph.increment_version([x for a in graph.writes for x in batch.values[a]])
    return results


def _run_passes(program: Program, batch: Batch, scalars: Scalars, generates: bool) -> Outputs:
    """Returns the outputs that have elements, which are all the last pass's."""
    outputs = None
    for sweep in program.passes:
        outputs = None
        if generates and batch.layout == Layout.DENSE:
            from . import launch

            outputs = launch.run(sweep, batch, scalars)
        if outputs is None:
            outputs = chain.run(sweep, batch, scalars)
    return list(outputs or ())


def _deliver(program: Program, batch: Batch, scalars: Scalars, swept: Outputs) -> Outputs:
    """Writes the scalars, and puts those that are returned among the other outputs."""
    outputs, writes = [], []
    for index, dtype, argument in program.sinks:
        if program.steps[index].place == Place.ELEMENTS:
            outputs += [swept.pop(0)] if argument is None else []
            continue
        values = scalars[index].to(dtype).expand(len(batch.entries)).unbind()
        if argument is None:
            outputs.append(list_ops.converted(values, dtype))
        else:
            writes.append((batch.values[argument], values))
    for targets, values in writes:
        list_ops.copy(targets, values)
    return outputs


def _as_one_list_op(graph: Graph, program: Program, batch: Batch) -> Outputs | None:
    """A multi-tensor kernel widens narrow floats by itself, so a lone op needs no conversions."""
    node = _lone_op(graph)
    if node is None or batch.layout == Layout.BROADCAST:
        return None
    dtype, inputs = program.sinks[0].dtype, []
    for position, argument in enumerate(node.inputs):
        kind, value = batch.signature[argument], batch.values[argument]
        if kind.place == Place.ELEMENTS:
            suits = kind.dtype == dtype
        else:
            suits = kind.rank is None and kind.dtype != torch.bool
            suits &= dtype.is_floating_point or position >= OPS[node.head].operands
        if not suits or (dtype.is_floating_point and dtype.itemsize == 1):
            return None
        inputs.append(value)
    results = list_ops.apply(node.head, inputs, in_place=bool(graph.writes))
    return None if results is None else [] if graph.writes else [results]


@functools.cache
def _lone_op(graph: Graph) -> Node | None:
    """The op, if the graph just applies one to its arguments, to return or to write in place."""
    count = len(graph.arguments)
    if graph.arguments != list(range(count)) or len(graph.nodes) == count:
        return None
    node, *rest = graph.nodes[count:]
    if node.head not in list_ops.FORMS:
        return None
    if not rest and graph.returns == [count] and not graph.writes:
        return node
    assigns = rest == [Node("assign", (count, node.inputs[0]))] and not graph.returns
    return node if assigns and graph.writes == {node.inputs[0]: count + 1} else None


@functools.cache
def _only_copies(graph: Graph) -> bool:
    others = [node.head for i, node in enumerate(graph.nodes) if i not in graph.arguments]
    return others in ([], ["like", "assign"]) and all(
        graph.role(argument) != "scalar" for argument in graph.used
    )


def _program(graph: Graph, batch: Batch) -> Program | None:
    return lower(graph, batch.signature, torch.get_default_dtype())


def _needs_the_loop(graph: Graph, values: Sequence[Any]) -> bool:
    return (
        not graph.attributes.keys().isdisjoint(("dims", "format"))
        or any(isinstance(x, Tensor) and type(x) not in PLAIN_TYPES for x in values)
        or in_func_transform()
        or in_forward_mode()
    )


def _with_numbers(forms: str, values: Sequence[Any]) -> tuple[str, list[Any]]:
    """Turns the CPU tensors that stand for numbers in a traced call back into numbers."""
    pairs = [
        ("NM"[value.dim()], value.tolist()) if form == "W" else (form, value)
        for form, value in zip(forms, values, strict=True)
    ]
    return "".join(form for form, _ in pairs), [value for _, value in pairs]


def _checked_parts(
    graph: Graph, forms: str, values: Sequence[Any], entries: list[int]
) -> list[Batch | list[int]]:
    """Integers would wrap where the CPU refuses a number, so the planner sees them first."""

    def stand_in(form: str, value: Any) -> Any:
        if form == "L":
            return [torch.ones((1,) * x.dim(), dtype=x.dtype, device="cpu") for x in value]
        return torch.ones(value.shape, dtype=value.dtype, device="cpu") if form == "T" else value

    parts = divide(graph, forms, values, entries)
    kinds = [kind for part in parts if isinstance(part, Batch) for kind in part.signature]
    if any(kind.place == Place.ELEMENTS and not kind.dtype.is_floating_point for kind in kinds):
        native.plan(graph.handle, *map(stand_in, forms, values))
    return parts
