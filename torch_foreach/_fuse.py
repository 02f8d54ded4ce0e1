"""`@fuse`: plain PyTorch for one entry, run over whole lists in one pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _captures
from ._arguments import entry_count, form_of, keyed, naming_keys, normalise
from ._graph import load
from ._listing import Listing, listing
from ._loop import ORIGINALS, entry_of
from ._native import native
from ._private_torch import constant_when_compiled
from ._route import fixed, run, run_registered, traceable
from ._symbol import Symbol
from ._trace import SYMBOLIC, Slot, Traced, call_with, name_of, trace, with_scalar_maths

VARIANT_TYPES = (bool, str, type(None), torch.dtype)


class Fused(Protocol):
    __wrapped__: Callable[..., Any]

    def __call__(self, *lists: Any, **scalars: Any) -> Any: ...

    def program(self, *lists: Any, **scalars: Any) -> Listing:
        """What a call with these arguments would run. Print it."""


class _Variants:
    """The traces of one function, by the arguments that select them."""

    def __init__(self, function: Callable[..., Any], is_ours: bool) -> None:
        self.function, self.is_ours = function, is_ours
        self.traces: dict[Any, Any] = {}  # by slots, and for the engine by `_flat_key`
        self.watched: list[tuple[_captures.Path, Any]] | None = [] if is_ours else None
        self.lifts = False

    def current(self) -> dict[Any, Any]:
        """The traces so far, or none if anything that the function captures may have changed."""
        if self.watched is not None:
            for path, before in self.watched:
                if _captures.read(self.function, path) is not before:
                    break
            else:
                return self.traces
        paths = _captures.find(self.function)
        self.lifts |= self.watched is not None or paths is None
        traces = self.traces = {}
        self.watched = (
            None if paths is None else [(p, _captures.read(self.function, p)) for p in paths]
        )
        return traces

    def get(self, slots: tuple[Slot, ...], traces: dict[Any, Traced] | None = None) -> Traced:
        traces = self.current() if traces is None else traces
        traced = traces.get(slots)
        if traced is None:
            name = name_of(self.function).lstrip("_") if self.is_ours else ""
            traced = traces[slots] = trace(self.function, slots, self.lifts, name)
            if not self.is_ours:
                ORIGINALS[traced.graph] = functools.partial(_run_plain, self.function, slots)
        return traced


def _run_plain(function: Any, slots: Sequence[Slot], arguments: list[Any]) -> list[Tensor]:
    result = call_with(function, slots, arguments)
    outputs: list[Tensor] = []
    for value in (
        () if result is None else result if isinstance(result, (tuple, list)) else [result]
    ):
        taken = any(value is other for other in (*arguments, *outputs))
        outputs.append(value.clone() if taken else torch.as_tensor(value))
    return outputs


# To the Dynamo of torch 2.11 a function is a constant, but an object is not.
_Owner = Callable[[], _Variants]


@constant_when_compiled
def _watched(owner: _Owner) -> tuple[_captures.Path, ...] | None:
    variants = owner()
    variants.current()
    return None if variants.lifts else tuple(path for path, _ in variants.watched or ())


@constant_when_compiled
def _traced(owner: _Owner, slots: tuple[Slot, ...]) -> tuple[str, str, tuple[Any, ...]]:
    graph, packing, numbers = owner().get(slots)
    return graph.text, packing, tuple(numbers)


@constant_when_compiled
def _fields(text: str) -> tuple[str, tuple[str, ...], tuple[bool, ...]]:
    graph = load(text)
    nodes = [graph.nodes[node] for node in graph.arguments]
    return graph.name, tuple(n.literal for n in nodes), tuple(n.head == "scalar" for n in nodes)


def _split(lists: tuple[Any, ...], scalars: dict[str, Any]) -> tuple[tuple[Slot, ...], list[Any]]:
    slots: list[Slot] = [(None, None if value is None else SYMBOLIC) for value in lists]
    values = [value for value in lists if value is not None]
    for name, value in scalars.items():
        if isinstance(value, VARIANT_TYPES):
            slots.append((name, value))
        else:
            slots.append((name, SYMBOLIC))
            values.append(value)
    return tuple(slots), values


def _flat_key(slots: tuple[Slot, ...]) -> tuple[Any, ...]:
    """The slots as `native.run_traced` lists them: each one's name, if any, and its value."""
    return tuple(item for name, value in slots for item in ((name, value) if name else (value,)))


def _packed(packing: str, keys: list[Any] | None, outputs: Sequence[Any]) -> Any:
    lists = tuple([keyed(keys, tuple(output)) for output in outputs])
    return None if packing == "none" else lists[0] if packing == "one" else lists


def _run_indirectly(text: str, packing: str, values: list[Any]) -> Any:
    keys, values = normalise(*_fields(text), values)
    forms, values = traceable(values)
    if is_dynamo_compiling():
        return _packed(packing, keys, run_registered(text, forms, values))
    with naming_keys(keys):
        return _packed(packing, keys, run(load(text), forms, values))


def _run_compiled(owner: _Owner, function: Any, slots: tuple[Slot, ...], values: list[Any]) -> Any:
    paths = _watched(owner)
    if paths is not None:
        # Reading them here makes Dynamo guard on them, and compile again when one changes.
        captured = [_captures.read(function, path) for path in paths]
        _guard(tuple([fixed(v) for v in captured if isinstance(v, (int, float, str, tuple))]))
        text, packing, numbers = _traced(owner, slots)
        return _run_indirectly(text, packing, [*values, *numbers])
    # What it captures has changed, or cannot be watched. Dynamo can follow the plain function.
    count = len(values)
    keys, values = normalise("fused", ["argument"] * count, [False] * count, values)
    forms = "".join([form_of(value) for value in values])
    rows = [
        call_with(function, slots, entry_of(forms, values, e))
        for e in range(entry_count(forms, values))
    ]
    if not rows or rows[0] is None:
        return None
    if isinstance(rows[0], (tuple, list)):
        return _packed("tuple", keys, list(zip(*rows, strict=True)))
    return _packed("one", keys, [rows])


@constant_when_compiled
def _guard(values: tuple[Any, ...]) -> int:
    return len(values)


def _wrap(function: Callable[..., Any], is_ours: bool) -> Any:
    variants = _Variants(function, is_ours)

    def owner() -> _Variants:
        return variants

    @functools.wraps(function)
    def fused(*lists: Any, **scalars: Any) -> Any:
        if is_dynamo_compiling():
            return _run_compiled(owner, function, *_split(lists, scalars))
        traces = variants.current()
        result = native.run_traced(traces, lists, scalars, True)
        if result is not NotImplemented:
            return result
        slots, values = _split(lists, scalars)
        if Symbol in map(type, values):  # a call from another fused function
            return with_scalar_maths(function)(*lists, **scalars)
        graph, packing, numbers = variants.get(slots, traces)
        if packing != "tuple" or len(graph.returns) > 1:  # the engine returns no tuple of one
            traces[_flat_key(slots)] = (graph.handle, *numbers)
        return _run_indirectly(graph.text, packing, [*values, *numbers])

    def program(*lists: Any, **scalars: Any) -> Listing:
        slots, values = _split(lists, scalars)
        graph, _, numbers = variants.get(slots)
        return listing(graph, normalise(*_fields(graph.text), values + numbers)[1])

    def run_given(lists: tuple[Any, ...], scalars: dict[str, Any]) -> None:
        """A call for its writes, which spares the microsecond that passing keywords takes."""
        if native.run_traced(variants.current(), lists, scalars, True) is NotImplemented:
            fused(*lists, **scalars)

    def check(lists: tuple[Any, ...], scalars: dict[str, Any]) -> None:
        """Raises what the call would, but runs nothing."""
        if native.run_traced(variants.current(), lists, scalars, False) is NotImplemented:
            slots, values = _split(lists, scalars)
            graph, _, numbers = variants.get(slots)
            native.plan(graph.handle, *values, *numbers)

    vars(fused).update(program=program, _run=run_given, _check=check)
    return fused


def fuse(function: Callable[..., Any]) -> Fused:
    """Turns plain PyTorch for one tensor into one pass over whole lists.

    Positional parameters take lists. Keyword-only ones take scalars: a number, a 0-d tensor, or one
    for each entry. A `bool`, `str`, dtype or `None` selects a variant. In-place operations on a
    parameter write to its list, and what is returned becomes output lists.

    >>> @fe.fuse
    ... def sign_step(param, grad, *, lr):
    ...     param -= lr * grad.sign()
    >>> params = [torch.ones(2)]
    >>> sign_step(params, [torch.tensor([3.0, -2.0])], lr=0.5)
    >>> params
    [tensor([0.5000, 1.5000])]
    """
    return _wrap(function, is_ours=False)


def kernel(function: Callable[..., Any]) -> Fused:
    """`fuse` for our own functions, which capture nothing that changes and may use any node."""
    return _wrap(function, is_ours=True)
