"""Runs a call in stages, each a call of its own: so autograd, shards and devices need no more."""

from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import route
from .._core.call import LIST, NUMBERS, Call, Outputs
from .._core.graph import LITERALS, TOTALS, Node
from .._core.private_torch import is_fake
from .._core.stages import FUNCTIONS as STAGES
from .._core.stages import size_of
from .._core.staging import Staging, staging_of
from .._eager.loop import loop
from .._ops.api import FUNCTIONS
from . import dtensor

# It gives a total's name and each entry's part, and is sent the total.
Progress = Generator[tuple[str, Sequence[Tensor]], Tensor, Outputs]


def run(call: Call, shares_memory: bool) -> Outputs:
    graph = call.graph
    if not call.entries:
        return [()] * len(graph.returns)
    if shares_memory and any(node.head in (*TOTALS, "stage") for node in graph.nodes):
        raise RuntimeError(
            f"foreach.{graph.name}: it works across the list, so a tensor that it writes must not "
            "share memory with any other argument"
        )
    tensors = (
        [x for a in call.lists() for x in call.values[a]] if is_fake(call.values[0][0]) else []
    )
    is_traced = tensors and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    # A tracer wants only shapes and dtypes, and shared memory only the loop's order.
    return loop(call) if is_traced or shares_memory else run_together([call])[0]


def run_together(calls: Sequence[Call]) -> list[Outputs]:
    """As one call: a total is over the entries of all."""
    running, total = [_stages(call.with_scalars_read(), *staging_of(call)) for call in calls], None
    results: list[Outputs] = []
    while running:
        asked, running = [(each, _resumed(each, total, results)) for each in running], []
        parts = [part for _, part in asked if part is not None]
        if parts:
            running = [each for each, part in asked if part is not None]
            stacked = dtensor.stack([x for _, own in parts for x in own])
            total = FUNCTIONS[parts[0][0].removeprefix("list_")]([stacked])[0]
    return results


def _resumed(progress: Progress, total: Any, results: list[Outputs]) -> Any:
    try:
        return progress.send(total)
    except StopIteration as end:
        return results.append(end.value)


def _stages(call: Call, staging: Staging, rows: list[Any]) -> Progress:
    graph = call.graph
    kept: dict[int, Any] = {}
    outputs: dict[int, Sequence[Tensor]] = {}
    for stage in staging.stages:
        if stage.graph is not None:
            found = route.run(call.with_graph(stage.graph, *[kept[node] for node in stage.takes]))
            (kept if stage.keeps else outputs).update(
                zip(stage.keeps or stage.outputs, found, strict=True)
            )
            continue
        node = graph.nodes[index := stage.keeps[0]]
        if node.head == "size":
            sizes = {
                row: size_of(node, own[node.inputs[0]] or ()) for row, own in staging.shapes.items()
            }
            kept[index] = [sizes[row] for row in rows]
        elif node.head == "stage":
            kept[index] = _applied(call, node, kept[node.inputs[0]])
        else:
            kept[index] = yield node.head, kept[node.inputs[0]]
    return [outputs[k] for k in range(len(graph.returns))]


def _applied(call: Call, node: Node, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A user's function of a list. Entries whose keywords differ go to it apart."""
    name, *keywords = node.literal.split(",")
    if name not in STAGES:
        raise RuntimeError(f"foreach.{call.graph.name}: import the module of its stage {name}")

    def column(index: int) -> Sequence[Any]:
        if call.graph.nodes[index].head in LITERALS:
            return [call.graph.nodes[index].number] * len(tensors)
        argument = call.graph.arguments.index(index)
        form, value = call.forms[argument], call.values[argument]
        value = [x.item() for x in value] if form is LIST else value
        value = value.tolist() if isinstance(value, Tensor) else value
        return value if form is NUMBERS or isinstance(value, list) else [value] * len(tensors)

    alike: dict[Any, list[int]] = {}
    for at, *numbers in zip(range(len(tensors)), *map(column, node.inputs[1:]), strict=True):
        alike.setdefault(tuple(numbers), []).append(at)
    results = list(tensors)
    for values, entries in alike.items():
        given = [tensors[at] for at in entries]
        found = STAGES[name](given, **dict(zip(keywords, values, strict=True)))
        if [getattr(x, "shape", None) for x in found] != [x.shape for x in given]:
            raise RuntimeError(f"foreach.{name}: a stage must return tensors of its input's shapes")
        for at, x in zip(entries, found, strict=True):
            results[at] = x
    return results
