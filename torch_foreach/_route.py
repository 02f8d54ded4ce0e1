"""Runs a graph: directly if nothing is watching, and through `torch.ops.foreach` otherwise."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import entry_count, form_of, select
from ._graph import Graph, load, only
from ._native import native
from ._private_torch import constant_when_compiled, root_of

Outputs = list[Sequence[Tensor]]  # for each output of a graph, its entries; or its gathered tensor


def run(graph: Graph, forms: str, values: Sequence[Any]) -> Outputs:
    """For arguments that are in the engine's forms already. It cannot be traced by Dynamo."""
    result = NotImplemented if "W" in forms else native.run(graph.handle, *values)
    if result is NotImplemented:
        return run_registered(graph.text, forms, values)
    return as_outputs(result, len(graph.returns))


def as_outputs(result: Any, count: int) -> Outputs:
    """Undoes the way in which the extension module abbreviates its results."""
    if isinstance(result, Tensor):
        return [[result]]
    return [result] if count == 1 else list(result or ())


def _varies(value: Any) -> bool:
    """Whether this is a float that Dynamo has seen change between calls."""
    if not torch.compiler.is_dynamo_compiling() or not isinstance(value, float):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def fixed(value: Any) -> Any:
    """The value as a constant, on which Dynamo then guards."""
    if not torch.compiler.is_dynamo_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, (tuple, list)):
        return tuple([fixed(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def traceable(values: Sequence[Any]) -> tuple[str, list[Any]]:
    """Forms and values, with changing floats as tensors: as numbers, each value would recompile."""
    forms, result = "", []
    for value in values:
        form = form_of(value)
        if form == "M" and any([_varies(number) for number in value]):
            form, value = "W", torch.stack([_held(number) for number in value])
        elif _varies(value):
            form, value = "W", _held(value)
        forms += form
        result.append(value)
    return forms, result


def _held(number: float) -> Tensor:
    return torch.ones((), dtype=torch.float64, device="cpu") * number


@constant_when_compiled
def _halves(text: str) -> tuple[str, str, int, bool, tuple[int, ...]]:
    graph = load(text)
    both = graph.returns and graph.writes
    returning, writing = (only(graph, writes).text if both else text for writes in (False, True))
    return returning, writing, len(graph.returns), graph.gathers, tuple(graph.writes)


def run_registered(text: str, forms: str, values: Sequence[Any]) -> Outputs:
    returning, writing, outputs, gathers, written = _halves(text)
    entries = entry_count(forms, values)
    for form, value in zip(forms, values, strict=True):
        if form in "LM" and len(value) != entries:
            _refuse_lengths(text, forms, values)
    if outputs and written and _repeats_a_destination(forms, values, written):
        calls = [run_registered(text, forms, select(forms, values, [e])) for e in range(entries)]
        return [tuple([call[k][0] for call in calls]) for k in range(outputs)]

    results: Outputs = []
    # An operator that writes cannot also return a list, so such a graph takes two calls.
    if outputs:
        tensors, numbers, _ = _flatten(forms, values, ())
        flat = torch.ops.foreach.fused(returning, forms, entries, tensors, numbers)
        size = 1 if gathers else entries
        results = [tuple(flat[k * size : (k + 1) * size]) for k in range(outputs)]
    if written:
        torch.ops.foreach.fused_(writing, forms, entries, *_flatten(forms, values, written))
    return results


def _repeats_a_destination(forms: str, values: Sequence[Any], written: tuple[int, ...]) -> bool:
    """Whether some entry uses a tensor, or a view of one, that an earlier entry writes."""
    seen: set[Tensor] = set()
    for entry in range(entry_count(forms, values)):
        roots = {a: root_of(values[a][entry]) for a, form in enumerate(forms) if form == "L"}
        if any([root in seen for root in roots.values()]):
            return True
        seen.update([roots[a] for a in written])
    return False


def _flatten(
    forms: str, values: Sequence[Any], written: tuple[int, ...]
) -> tuple[list[Tensor], list[Any], list[Tensor]]:
    lists: tuple[list[Tensor], list[Any], list[Tensor]] = ([], [], [])
    for argument, (form, value) in enumerate(zip(forms, values, strict=True)):
        target = lists[1 if form in "NM" else 2 if argument in written else 0]
        target.extend(value if form in "LM" else [value])
    return lists


def _refuse_lengths(text: str, forms: str, values: Sequence[Any]) -> None:
    graph = load(text)
    lengths = {
        graph.nodes[node].literal: len(value)
        for node, form, value in zip(graph.arguments, forms, values, strict=True)
        if form in "LM"
    }
    raise RuntimeError(f"foreach.{graph.name}: the lists differ in length: {lengths}")
