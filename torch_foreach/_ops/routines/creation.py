"""Lists of new tensors: allocated in one call, and then filled in one pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from ..._core.arguments import (
    Structure,
    entries_of,
    key_of,
    normalise,
    rebuilt,
    tensor_lists,
    with_keys,
)
from ..._core.native import native
from ..._core.trees import is_container
from ..api import FUNCTIONS
from ..glossary import explained
from ..library import define_composite, delivered
from ..types import Device, Results, Scalars, Shapes, Tensors


def _is_direct(dtype: Any, device: Device) -> bool:
    if torch.compiler.is_dynamo_compiling() or native.is_observed():
        return False
    on_cpu = device is None or torch.device(device).type == "cpu"
    return on_cpu and isinstance(dtype, torch.dtype | None)


def _completed(
    name: str,
    structure: Structure | None,
    made: Any,
    sources: Sequence[Any],
    make: Callable[[Any], Tensor],
) -> Any:
    """Has PyTorch make whatever the kernel did not, or say why it cannot be made."""
    if type(made) is tuple:
        return rebuilt(structure, made)
    if torch.compiler.is_dynamo_compiling():
        return rebuilt(structure, tuple([make(source) for source in sources]))
    results = made if type(made) is list else [None] * len(sources)
    for entry, source in enumerate(sources):
        try:
            results[entry] = make(source) if results[entry] is None else results[entry]
        except (RuntimeError, TypeError) as error:
            key = entry if structure is None else key_of(structure, entry)
            error.args = (f"foreach.{name}: entry {key}: {error}",)
            raise
    return rebuilt(structure, tuple(results))


def _finished(name: str, results: Any, requires_grad: bool, out: Any = None) -> Any:
    results = delivered(name, results, out)
    if requires_grad:
        for tensor in entries_of(results)[1]:
            tensor.requires_grad_()
    return results


def _widest(dtype: torch.dtype | None, out: Any) -> torch.dtype | None:
    """As in PyTorch, `out` gives the dtype if none is named. Of several, the widest serves."""
    if dtype is not None or not is_container(out) or isinstance(out, Iterator):
        return dtype
    dtypes = [x.dtype for x in entries_of(out)[1] if isinstance(x, Tensor)]
    return functools.reduce(torch.promote_types, dtypes) if dtypes else None


def _holds_shapes(value: Any) -> bool:
    """A sequence of sizes is one shape, and so a leaf."""
    if isinstance(value, (tuple, list)):
        return len(value) > 0 and (value[0] is None or is_container(value[0]))
    return is_container(value) and not isinstance(value, range)


def _allocated(shapes: Sequence[Any], dtype: torch.dtype | None) -> Any:
    """The kernel's results, if it can read these shapes."""
    if not set(map(type, shapes)) <= {tuple, list, torch.Size}:
        return NotImplemented
    options = list(chain(*shapes)), list(map(len, shapes)), dtype or torch.get_default_dtype()
    return native.routine("empty", (), (), options, (), True)


def _empty(name: str, shapes: Any, dtype: torch.dtype | None, device: Device) -> Any:
    direct, structure = _is_direct(dtype, device), None
    made = _allocated(shapes, dtype) if direct and type(shapes) in (list, tuple) else NotImplemented
    if made is NotImplemented:
        structure, shapes = entries_of(shapes, _holds_shapes)
        shapes = [(shape,) if isinstance(shape, int) else shape for shape in shapes]
        made = _allocated(shapes, dtype) if direct else None
    make = functools.partial(torch.empty, dtype=dtype, device=device)
    return _completed(name, structure, made, shapes, make)


def _empty_like(
    name: str, like: Any, dtype: torch.dtype | None, device: Device, memory_format: Any
) -> Any:
    def allocated() -> Any:
        return native.routine("empty_like", ("self",), (like,), (dtype,), (), True)

    direct = _is_direct(dtype, None) and device is None and memory_format == torch.preserve_format
    structure, made = None, allocated() if direct else NotImplemented
    if made is NotImplemented:
        structure, (like,) = tensor_lists(name, ["self"], [like])
        made = allocated() if direct else None
    memory_format = None if memory_format == torch.preserve_format else memory_format  # for sparse
    make = functools.partial(
        torch.empty_like, dtype=dtype, device=device, memory_format=memory_format
    )
    return _completed(name, structure, made, like, make)


def _dtype_of(value: Any) -> torch.dtype:
    """That of `torch.full`, for the widest kind among the values."""
    if isinstance(value, Tensor):
        return value.dtype
    if isinstance(value, list):
        return functools.reduce(torch.promote_types, [_dtype_of(v) for v in value], torch.bool)
    if isinstance(value, int):
        return torch.bool if isinstance(value, bool) else torch.int64
    default = torch.get_default_dtype()
    return torch.promote_types(default, torch.complex64) if isinstance(value, complex) else default


@explained
def zeros(
    shapes: Shapes,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    out: Tensors | None = None,
) -> Results:
    """A tensor of zeros for each shape.

    >>> fe.zeros([(2,), (1, 1)])
    (tensor([0., 0.]), tensor([[0.]]))
    """
    results = _empty("zeros", shapes, _widest(dtype, out), device)
    return _finished("zeros", FUNCTIONS["zero_"](results), requires_grad, out)


@explained
def ones(
    shapes: Shapes,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    out: Tensors | None = None,
) -> Results:
    """A tensor of ones for each shape."""
    results = _empty("ones", shapes, _widest(dtype, out), device)
    return _finished("ones", FUNCTIONS["fill_"](results, 1), requires_grad, out)


@explained
def full(
    shapes: Shapes,
    fill_value: Scalars,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    out: Tensors | None = None,
) -> Results:
    """A tensor for each shape, filled with a scalar."""
    structure, value = entries_of(fill_value) if is_container(fill_value) else (None, fill_value)
    (value,) = with_keys(structure, normalise, "full", ["fill_value"], [True], [value])[1]
    results = _empty("full", shapes, _widest(dtype, out) or _dtype_of(value), device)
    fill_value = rebuilt(structure, value)
    return _finished("full", FUNCTIONS["fill_"](results, fill_value), requires_grad, out)


@explained
def eye(
    sizes: Shapes,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    out: Tensors | None = None,
) -> Results:
    """An identity matrix for each size, which is a number or a pair of rows and columns."""
    structure, entries = entries_of(sizes, _holds_shapes)
    dtype = _widest(dtype, out)
    pairs = [tuple(n) if isinstance(n, (tuple, list)) else (n, n) for n in entries]
    if not all([len(pair) == 2 for pair in pairs]):
        raise TypeError("foreach.eye: each of sizes must be a number or a pair")
    made = None
    if _is_direct(dtype, device):
        options = list(chain(*pairs)), dtype or torch.get_default_dtype()
        made = native.routine("eye", (), (), options, (), True)
    results = _completed(
        "eye", structure, made, pairs, lambda n: torch.eye(*n, dtype=dtype, device=device)
    )
    return _finished("eye", results, requires_grad, out)


@explained
def empty_like(
    self: Tensors,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Results:
    """An uninitialised tensor like each one."""
    results = _empty_like("empty_like", self, dtype, device, memory_format)
    return _finished("empty_like", results, requires_grad)


@explained
def zeros_like(
    self: Tensors,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Results:
    """A tensor of zeros like each one."""
    results = _empty_like("zeros_like", self, dtype, device, memory_format)
    return _finished("zeros_like", FUNCTIONS["zero_"](results), requires_grad)


@explained
def ones_like(
    self: Tensors,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Results:
    """A tensor of ones like each one."""
    results = _empty_like("ones_like", self, dtype, device, memory_format)
    return _finished("ones_like", FUNCTIONS["fill_"](results, 1), requires_grad)


@explained
def full_like(
    self: Tensors,
    fill_value: Scalars,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Results:
    """A tensor like each one, filled with a scalar."""
    results = _empty_like("full_like", self, dtype, device, memory_format)
    return _finished("full_like", FUNCTIONS["fill_"](results, fill_value), requires_grad)


def _register() -> None:
    """A schema has no nested lists, so shapes are their sizes in a row, and the rank of each."""
    options = "*, ScalarType? dtype=None, Device? device=None) -> Tensor[]"

    def from_shapes(
        function: Any, sizes: list[int], ranks: list[int], *rest: Any, **named: Any
    ) -> Any:
        if sum(ranks) != len(sizes) or min(ranks, default=0) < 0:
            raise ValueError(f"foreach.{function.__name__}: the ranks do not fit the sizes")
        remaining = iter(sizes)
        return function([tuple(islice(remaining, rank)) for rank in ranks], *rest, **named)

    shapes, value = "SymInt[] sizes, int[] ranks", ", Scalar fill_value"
    for function, arguments in {
        zeros: shapes,
        ones: shapes,
        full: shapes + value,
        eye: "int[] sizes",
        empty_like: "Tensor[] self",
        zeros_like: "Tensor[] self",
        ones_like: "Tensor[] self",
        full_like: "Tensor[] self" + value,
    }.items():
        kernel: Any = functools.partial(from_shapes, function) if shapes in arguments else function
        define_composite(f"{function.__name__}({arguments}, {options}", kernel)


_register()
