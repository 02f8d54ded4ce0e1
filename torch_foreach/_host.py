"""What the engine calls back into. Each function takes a graph's text, forms and arguments."""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _autograd, _cuda, _distributed
from ._api import FUNCTIONS
from ._arguments import entry_count, select
from ._graph import Builder, Graph, load
from ._loop import entry_of, is_rehearsable, loop, rehearse, with_scalars_read
from ._route import Outputs, run
from ._table import OPS

_BACKENDS = (_cuda,)
_KIND_OF_TENSOR = operator.attrgetter("__class__", "device", "dtype", "layout", "ndim", "is_nested")


class _Route(NamedTuple):
    backend: Callable[[Graph, str, list[Any], list[int]], Outputs]
    gpu: torch.device | None


def _firsts_alike(forms: str, values: list[Any], entries: list[int]) -> dict[int, int]:
    """For each entry, the first with the same kinds of argument, which can stand for it."""
    columns = [
        map(_KIND_OF_TENSOR if form == "L" else type, map(value.__getitem__, entries))
        for form, value in zip(forms, values, strict=True)
        if form in "LM"
    ]
    firsts: dict[tuple[Any, ...], int] = {}
    kinds = zip(*columns, strict=True)
    return dict(zip(entries, map(firsts.setdefault, kinds, entries), strict=True))


def _telling_entries(
    forms: str, values: list[Any], firsts: dict[int, int], routes: dict[int, _Route]
) -> list[int]:
    """The entries to rehearse: the first of each kind and, in PyTorch's loop, of each odd shape."""
    lists = [value for form, value in zip(forms, values, strict=True) if form == "L"]
    telling: dict[Any, int] = {first: first for first in routes}
    looped = {first for first, route in routes.items() if route.backend is loop}
    for entry, first in firsts.items() if looped else ():
        if first in looped and all(is_rehearsable(xs[entry]) for xs in lists):
            shapes = tuple([xs[entry].shape for xs in lists])
            if 0 in shapes[0] or len(set(shapes)) > 1:
                telling.setdefault((first, shapes), entry)
    return sorted(set(telling.values()))


def hand_over(
    text: str, forms: str, values: list[Any], entries: list[int]
) -> Callable[[int, int], Outputs]:
    """Prepares PyTorch's share of a call. The result runs a slice of `entries`."""
    graph = load(text)
    if graph.writes:
        values = with_scalars_read(graph, forms, values)
    # This comes before any device's backend, which then gets the local shards in a call of its own.
    if distributed := _distributed.backend_for(forms, values):
        return distributed.hand_over(graph, forms, values, entries)
    firsts = _firsts_alike(forms, values, entries)
    routes = {
        first: _route(graph, forms, values, first) for first in dict.fromkeys(firsts.values())
    }
    for entry in _telling_entries(forms, values, firsts, routes) if graph.writes else ():
        moved = _scalars_on(routes[firsts[entry]].gpu, graph, forms, values)
        rehearse(graph, entry_of(forms, moved, entry), entry)

    def run_slice(start: int, stop: int) -> Outputs:
        outputs: list[list[Tensor]] = [[] for _ in graph.returns]
        for (backend, gpu), stretch in groupby(entries[start:stop], lambda e: routes[firsts[e]]):
            parts = backend(graph, forms, _scalars_on(gpu, graph, forms, values), list(stretch))
            for output, part in zip(outputs, parts, strict=True):
                output += part
        return list(outputs)

    return run_slice


def _route(graph: Graph, forms: str, values: list[Any], entry: int) -> _Route:
    tensors = {a: values[a][entry] for a, form in enumerate(forms) if form == "L"}
    swept = [x for a, x in tensors.items() if graph.role(a) != "scalar"]
    gpu = next((x.device for x in swept if x.is_cuda), None)
    scalars = [tensors.get(a, values[a]) for a in _read_only_scalars(graph, forms)]
    if gpu is None and any(x.is_cuda for x in scalars):
        return _Route(_run_again, None)
    claims = (backend.run for backend in _BACKENDS if backend.claims([*tensors.values()]))
    return _Route(next(claims, loop), gpu)


def _run_again(graph: Graph, forms: str, values: list[Any], entries: list[int]) -> Outputs:
    """For entries that the engine may take after all, now that their scalars are on the CPU."""
    return run(graph, forms, select(forms, values, entries))


@functools.cache
def _read_only_scalars(graph: Graph, forms: str) -> list[int]:
    return [
        a
        for a, form in enumerate(forms)
        if form == "T" or (form == "L" and graph.role(a) == "scalar" and a not in graph.writes)
    ]


def _scalars_on(gpu: torch.device | None, graph: Graph, forms: str, values: list[Any]) -> list[Any]:
    """A scalar on one GPU, such as the norm that clips a list, serves entries on any device."""

    def moved(x: Tensor) -> Tensor:
        return x if not x.is_cuda else x.to(gpu) if gpu else x.cpu()

    values = list(values)
    for a in _read_only_scalars(graph, forms):
        values[a] = moved(values[a]) if forms[a] == "T" else list(map(moved, values[a]))
    return values


def one_by_one(text: str, forms: str, values: list[Any]) -> Outputs:
    """Makes a call for each entry of a graph that only writes."""
    graph = load(text)
    values = with_scalars_read(graph, forms, values)
    for entry in range(entry_count(forms, values)):
        run(graph, forms, select(forms, values, [entry]))
    return []


def differentiate(text: str, forms: str, values: list[Any]) -> Outputs:
    graph = load(text)
    return gather(text, forms, values) if graph.gathers else _autograd.call(graph, forms, values)


@functools.cache
def _ungathered(graph: Graph) -> Graph:
    builder = Builder(graph.name, graph.nodes)
    head, inputs, _ = graph.nodes[graph.returns[0]]
    if "total" in graph.attributes:
        count = OPS[head].operands
        inputs = (*(builder.add("widen", node) for node in inputs[:count]), *inputs[count:])
    return builder.finish([builder.add(head, *inputs)])


def gather(text: str, forms: str, values: list[Any]) -> Outputs:
    """A stack or a total in two steps, for when the engine cannot do it in one."""
    graph = load(text)
    distributed = _distributed.backend_for(forms, values)
    for backend in [distributed] if distributed else _BACKENDS:
        if (gathered := backend.gather(graph, forms, values)) is not None:
            return [[gathered]]
    reduction = graph.nodes[graph.returns[0]]
    if "total" in graph.attributes and reduction.head == "norm":
        # A norm of nothing may be an error, though it adds nothing to the total.
        filled = [e for e, x in enumerate(values[0]) if not _is_empty(x)]
        values = select(forms, values, filled) if filled else [values[0][:1], 2]
        forms = forms if filled else "LN"
    (results,) = run(_ungathered(graph), forms, values)
    if not results:
        return [[torch.zeros(0 if "stack" in graph.attributes else ())]]
    if distributed:
        stacked = distributed.stack(results)
    else:
        stacked = torch.stack([result.to(results[0].device) for result in results])
    if "stack" in graph.attributes:
        return [[stacked]]
    if reduction.head == "norm" and not (forms[1] == "N" and values[1] == 0):
        return [FUNCTIONS["norm"]([stacked], values[1])]
    return [FUNCTIONS["all" if reduction.head == "all" else "sum"]([stacked])]


def _is_empty(tensor: Tensor) -> bool:
    sizes: Sequence[Any] = tensor.shape
    return any(type(size) is int and size == 0 for size in sizes)
