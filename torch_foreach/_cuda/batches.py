"""Sorts a call's entries into batches that may run together, in an order that the loop allows."""

import enum
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import select
from .._graph import Graph
from .dtypes import NUMBER_DTYPES, Kind, Place, Signature

_DTYPES = {
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}
_UNUSED = Kind(torch.float64, Place.HOST, None)
_FACTS: tuple[Callable[[Tensor], Any], ...] = (
    operator.attrgetter("is_cuda", "device", "dtype", "shape", "requires_grad"),
    Tensor.data_ptr,
    Tensor.stride,
    Tensor.is_neg,
)


class Layout(enum.Enum):
    DENSE = enum.auto()  # an entry's tensors have one shape and one order, and have no gaps
    STRIDED = enum.auto()  # they have one shape
    BROADCAST = enum.auto()


class Batch(NamedTuple):
    """Entries on one device with the same dtypes. None touches what another writes."""

    entries: list[int]
    values: list[Any]  # the arguments, for these entries alone
    leads: list[Tensor]  # for each entry, a tensor of its shape
    signature: Signature
    layout: Layout

    @property
    def device(self) -> torch.device:
        return self.leads[0].device


class _Part(NamedTuple):
    """A batch without its tensors, which a cache must not keep alive."""

    entries: list[int]
    lead: int = 0  # the argument with the leads
    signature: Signature = ()  # empty if the entries are left to the loop
    layout: Layout = Layout.BROADCAST


def divide(
    graph: Graph, forms: str, values: Sequence[Any], entries: list[int]
) -> list[Batch | list[int]]:
    """Batches, and lists of the entries that are left to the loop, in the order to run them."""
    # Sorting takes longer than a GPU takes for the step, and training repeats the same calls.
    fingerprint = _fingerprint(forms, values, entries)
    slot = _slot(graph, forms, torch.is_grad_enabled(), fingerprint) if fingerprint else []
    if not slot:
        slot[:] = _sort(graph, forms, values, entries)

    def batch_of(part: _Part) -> Batch:
        own = select(forms, values, part.entries)
        return Batch(part.entries, own, own[part.lead], part.signature, part.layout)

    return [batch_of(part) if part.signature else part.entries for part in slot]


@functools.lru_cache(maxsize=64)
def _slot(*key: Any) -> list[_Part]:
    return []


def _fingerprint(forms: str, values: Sequence[Any], entries: list[int]) -> tuple[Any, ...] | None:
    """All that `_sort` looks at, or None if some tensor has no strides."""
    facts: list[Any] = [tuple(entries)]
    for form, value in zip(forms, values, strict=True):
        if form == "L":
            tensors = [value[entry] for entry in entries]
            try:
                facts += [tuple(map(read, tensors)) for read in _FACTS]
            except RuntimeError:
                return None
        elif form == "M":
            facts.append(tuple(map(type, value)))
        else:
            facts.append(_FACTS[0](value) if form == "T" else type(value))
    return tuple(facts)


def _sort(graph: Graph, forms: str, values: Sequence[Any], entries: list[int]) -> Iterator[_Part]:
    lists = [a for a in sorted(graph.used) if forms[a] == "L"]
    swept = [a for a in lists if graph.role(a) != "scalar"]
    varied = [a for a in sorted(graph.used) if forms[a] in "LM" and a not in swept]
    watched = [a for a in lists if a in swept or a in graph.writes]

    def key_of(entry: int) -> tuple[Any, ...] | None:
        shared = _sweep_key([values[a][entry] for a in swept])
        return shared and (*shared, *[_scalar_key(values[a][entry]) for a in varied])

    def part_of(members: list[int]) -> _Part:
        own = select(forms, values, members[:1])
        kinds = [
            _kind(value[0] if forms[a] in "LM" else value, a in swept)
            if a in graph.used
            else _UNUSED
            for a, value in enumerate(own)
        ]
        signature, layout = tuple(filter(None, kinds)), _layout([own[a][0] for a in swept])
        if len(signature) < len(own) or (layout == Layout.BROADCAST and _borrows_shapes(graph)):
            return _Part(members)
        return _Part(members, swept[0], signature, layout)

    keys = {entry: key_of(entry) if swept else None for entry in entries}
    # The memory behind the loop's entries is unknown, so nothing moves past them.
    for is_foreign, group in groupby(entries, lambda entry: keys[entry] is None):
        stretch = list(group)
        if is_foreign:
            yield _Part(stretch)
            continue
        sharing: dict[int, bool] = {}
        if graph.writes:
            spans = [[_span(values[a][e]) for e in stretch] for a in watched]
            sharing = _sharing(spans, [a in graph.writes for a in watched])
        alike: dict[Any, list[int]] = {}
        for position, entry in enumerate(stretch):
            if position not in sharing:
                alike.setdefault(keys[entry], []).append(entry)
        yield from map(part_of, alike.values())
        for position, with_itself in sorted(sharing.items()):
            yield (_Part if with_itself else part_of)([stretch[position]])


def _sweep_key(tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """What the entries of a batch have in common, or None if these are not just GPU memory."""
    device, key = tensors[0].device, []
    for x in tensors:
        if not x.is_cuda or x.layout != torch.strided or x.is_nested or x.is_neg():
            return None
        if x.device != device or _span(x)[1] > _end_of_storage(x):
            return None
        if x.requires_grad and torch.is_grad_enabled():
            return None
        key.append((x.dtype, x.dim() == 0))
    return device, _layout(tensors), *key


def _scalar_key(value: Any) -> Any:
    return (value.dtype, value.device, value.is_cuda) if isinstance(value, Tensor) else type(value)


def _kind(value: Any, is_swept: bool) -> Kind | None:
    if not isinstance(value, Tensor):
        dtype = NUMBER_DTYPES.get(type(value))
        return None if dtype is None else Kind(dtype, Place.HOST, None)
    if value.dtype not in _DTYPES or (value.requires_grad and torch.is_grad_enabled()):
        return None
    if is_swept:
        return Kind(value.dtype, Place.ELEMENTS, min(value.dim(), 1))
    return Kind(value.dtype, Place.DEVICE if value.is_cuda else Place.HOST, 0)


def _layout(tensors: list[Tensor]) -> Layout:
    lead, shape = tensors[0], tensors[0].shape
    if any([x.shape != shape for x in tensors]):
        return Layout.BROADCAST
    if 0 in shape:  # PyTorch knows which reductions of nothing are errors
        return Layout.STRIDED
    if all([x.is_contiguous() for x in tensors]):
        return Layout.DENSE
    order = sorted(range(len(shape)), key=lead.stride, reverse=True)
    return (
        Layout.DENSE if all(x.permute(order).is_contiguous() for x in tensors) else Layout.STRIDED
    )


@functools.cache
def _borrows_shapes(graph: Graph) -> bool:
    """Whether some value takes its shape from a tensor that it is not computed from."""
    return any(node.head in ("like", "noise", "dither", "out") for node in graph.nodes)


def _span(x: Tensor) -> tuple[int, int]:
    """The first address of a tensor, and the one after its last."""
    start = x.data_ptr()
    if x.is_contiguous():
        return start, start + x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return start, start + (last + 1) * x.itemsize


def _end_of_storage(x: Tensor) -> int:
    """A storage may have been freed under its tensors, as FSDP does, or never have existed."""
    storage = x.untyped_storage()
    return storage.data_ptr() + storage.nbytes() if x.data_ptr() else 0


def _sharing(spans: list[list[tuple[int, int]]], written: list[bool]) -> dict[int, bool]:
    """The entries with written memory in common, and whether each has some with itself."""
    uses = sorted(
        (start, end, entry, writes)
        for column, writes in zip(spans, written, strict=True)
        for entry, (start, end) in enumerate(column)
        if start < end
    )
    found: dict[int, bool] = {}
    open_uses: dict[bool, list[tuple[int, int]]] = {False: [], True: []}  # by whether they write
    for start, end, entry, writes in uses:
        for kind in (True, False) if writes else (True,):
            open_uses[kind] = [use for use in open_uses[kind] if use[0] > start]
            for _, other in open_uses[kind]:
                found.setdefault(other, False)
                found[entry] = found.get(entry, False) or other == entry
        open_uses[writes].append((end, entry))
    return found
