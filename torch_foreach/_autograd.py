"""Runs a call under autograd: in-place ones become a pure call and an overwrite."""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from . import _adjoint
from ._api import FUNCTIONS
from ._arguments import entry_count, select
from ._explain import note_handover
from ._function import apply
from ._graph import Graph, as_returning
from ._loop import IN_ORDER, entry_of, loop, rehearse, tensors_share_memory, with_scalars_read
from ._native import native
from ._private_torch import in_forward_mode, in_func_transform, in_functionalize, memory_of, root_of
from ._route import Outputs


def call(graph: Graph, forms: str, values: list[Any]) -> Outputs:
    entries = entry_count(forms, values)
    if not entries:
        return [()] * len(graph.returns)
    _check_destinations(graph, values)
    reason = _obstacle(graph, forms, values)
    if graph.writes:
        values = with_scalars_read(graph, forms, values)
    if reason:
        for entry in range(entries) if graph.writes and not in_func_transform() else ():
            rehearse(graph, entry_of(forms, values, entry), entry)
        note_handover(graph.name, entries, reason)
        return loop(graph, forms, values)
    if not graph.writes:
        return apply(graph, forms, values)
    if not _entries_share_memory(graph, forms, values):
        return _in_place(graph, forms, values)
    calls = [_in_place(graph, forms, select(forms, values, [entry])) for entry in range(entries)]
    return [[outputs[k][0] for outputs in calls] for k in range(len(graph.returns))]


def _check_destinations(graph: Graph, values: list[Any]) -> None:
    if not torch.is_grad_enabled():
        return
    for argument in graph.writes:
        if graph.nodes[graph.arguments[argument]].literal == "out" and graph not in IN_ORDER:
            for a, value in enumerate(values):
                for entry, x in enumerate(value if isinstance(value, list) else [value]):
                    if isinstance(x, Tensor) and x.requires_grad:
                        raise RuntimeError(
                            f"{graph.label(a, entry)} requires grad, but a call with out= does "
                            "not support automatic differentiation"
                        )
        for entry, tensor in enumerate(values[argument]):
            if tensor.requires_grad and root_of(tensor).is_leaf and root_of(tensor).requires_grad:
                raise RuntimeError(
                    f"{graph.label(argument, entry)} is a leaf that requires grad, or a view of "
                    "one, so it cannot be written in place; use torch.no_grad()"
                )


@functools.cache
def _sweeps(graph: Graph, forms: str) -> int:
    elementwise = _adjoint.per_element(graph, forms)
    reductions = sum(node.reduces for node in graph.nodes)
    sinks = [*graph.returns, *graph.writes.values()]
    return reductions + sum(elementwise[n] and not graph.nodes[n].reduces for n in sinks)


def _has_complex_or_sparse(forms: str, values: list[Any]) -> bool:
    return any(
        isinstance(x, complex)
        or (form not in "NM" and (x.is_complex() or x.layout != torch.strided or x.is_nested))
        for form, value in zip(forms, values, strict=True)
        for x in (value if form in "LM" else [value])
    )


def _obstacle(graph: Graph, forms: str, values: list[Any]) -> str | None:
    """Why the derivative table does not hold for this call, if it does not."""
    if in_functionalize():
        return "torch.func.functionalize"
    if not native.are_plain(*values) and _has_complex_or_sparse(forms, values):
        return "the gradient of a complex or sparse tensor"
    lists = [a for a in graph.used if forms[a] == "L" and graph.role(a) != "scalar"]
    rows = list(zip(*(values[a] for a in lists), strict=True))
    if _sweeps(graph, forms) > 1 and any(x.shape != row[0].shape for row in rows for x in row):
        return "the gradient of several results that broadcast"
    if graph in IN_ORDER and any(map(tensors_share_memory, rows)):
        return "its tensors share memory with each other"
    return None


def _entries_share_memory(graph: Graph, forms: str, values: list[Any]) -> bool:
    writer: dict[int, int] = {}
    for argument in graph.writes:
        for entry, tensor in enumerate(values[argument]):
            writer.setdefault(memory_of(tensor), entry)
    return any(
        writer.get(memory_of(tensor), entry) != entry
        for form, value in zip(forms, values, strict=True)
        if form == "L"
        for entry, tensor in enumerate(value)
    )


def _in_place(graph: Graph, forms: str, values: list[Any]) -> Outputs:
    pure = as_returning(graph)
    everything = frozenset(range(len(values))), frozenset(range(len(pure.returns)))
    backward = _adjoint.backward(pure, forms, *everything).graph
    # What backward will read must not be what is about to be overwritten.
    doomed = {memory_of(tensor) for argument in graph.writes for tensor in values[argument]}
    inputs = list(values)
    for a in backward.read if backward else ():
        if a < len(forms) and forms[a] == "L" and not doomed.isdisjoint(map(memory_of, values[a])):
            inputs[a] = FUNCTIONS["clone"](values[a])
    outputs = apply(pure, forms, inputs)
    targets = list(chain.from_iterable(values[argument] for argument in graph.writes))
    _overwrite(targets, list(chain.from_iterable(outputs[len(graph.returns) :])))
    return outputs[: len(graph.returns)]


def _overwrite(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    # Autograd lets a node with several outputs write only to tensors that are not views.
    together = []
    one_node = not in_func_transform() and not in_forward_mode()
    for target, source in zip(targets, sources, strict=True):
        if (
            one_node
            and root_of(target) is target
            and source.requires_grad
            and target.is_floating_point()
        ):
            together.append((target, source))
        else:
            target.copy_(source)
    if together:
        _Overwrite.apply(*chain(*zip(*together, strict=True)))


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        targets, sources = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        FUNCTIONS["copy_"](targets, sources)
        ctx.mark_dirty(*targets)
        ctx.set_materialize_grads(False)
        return targets

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * len(grads) + grads
