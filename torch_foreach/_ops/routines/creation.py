"""Lists of new tensors: allocated in one call, and then filled in one pass."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from ..._core.arguments import keyed, normalise, tensor_lists
from ..._core.native import native
from ..api import FUNCTIONS
from ..library import define_composite, write_out

Device = torch.device | str | int | None
DType = torch.dtype | None


def _is_direct(dtype: Any, device: Device) -> bool:
    if torch.compiler.is_dynamo_compiling() or native.is_observed():
        return False
    on_cpu = device is None or torch.device(device).type == "cpu"
    return on_cpu and isinstance(dtype, torch.dtype | None)


def _completed(name: str, made: Any, sources: Sequence[Any], make: Callable[[Any], Tensor]) -> Any:
    """Has PyTorch make whatever the kernel did not, or say why it cannot be made."""
    if type(made) is tuple:
        return made
    if torch.compiler.is_dynamo_compiling():
        return tuple([make(source) for source in sources])
    results = made if type(made) is list else [None] * len(sources)
    for entry, source in enumerate(sources):
        try:
            results[entry] = make(source) if results[entry] is None else results[entry]
        except (RuntimeError, TypeError) as error:
            error.args = (f"foreach.{name}: entry {entry}: {error}",)
            raise
    return tuple(results)


def _finished(name: str, results: Any, requires_grad: bool, out: Any = None) -> Any:
    if out is not None:
        results = write_out(name, results, out)
    if requires_grad:
        for tensor in results.values() if isinstance(results, Mapping) else results:
            tensor.requires_grad_()
    return results


def _widest(dtype: DType, out: Any) -> DType:
    """As in PyTorch, `out` gives the dtype if none is named. Of several, the widest serves."""
    if dtype is not None or not isinstance(out, (list, tuple, Mapping)):
        return dtype
    outs = out.values() if isinstance(out, Mapping) else out
    dtypes = [x.dtype for x in outs if isinstance(x, Tensor)]
    return functools.reduce(torch.promote_types, dtypes) if dtypes else None


def _shapes(shapes: Any) -> tuple[list[Any] | None, list[Any]]:
    if isinstance(shapes, Mapping):
        return list(shapes.keys()), list(shapes.values())
    return None, list(shapes)


def _empty(name: str, shapes: Any, dtype: DType, device: Device) -> Any:
    keys, shapes = _shapes(shapes)
    shapes = [(shape,) if isinstance(shape, int) else shape for shape in shapes]
    made = None
    if _is_direct(dtype, device) and set(map(type, shapes)) <= {tuple, list, torch.Size}:
        options = list(chain(*shapes)), list(map(len, shapes)), dtype or torch.get_default_dtype()
        made = native.routine("empty", (), (), options, (), True)
    make = functools.partial(torch.empty, dtype=dtype, device=device)
    return keyed(keys, _completed(name, made, shapes, make))


def _empty_like(name: str, like: Any, dtype: DType, device: Device, memory_format: Any) -> Any:
    made, keys = None, None
    direct = _is_direct(dtype, None) and device is None and memory_format == torch.preserve_format
    if not direct or type(like) not in (list, tuple):
        keys, (like,) = tensor_lists(name, ["self"], [like])
    if direct:
        made = native.routine("empty_like", ("self",), (like,), (dtype,), (), True)
    if made is NotImplemented:
        tensor_lists(name, ["self"], [like])
    memory_format = None if memory_format == torch.preserve_format else memory_format  # for sparse
    make = functools.partial(
        torch.empty_like, dtype=dtype, device=device, memory_format=memory_format
    )
    return keyed(keys, _completed(name, made, like, make))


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


def zeros(
    shapes: Any,
    *,
    dtype: DType = None,
    device: Device = None,
    requires_grad: bool = False,
    out: Any = None,
) -> Any:
    """A tensor of zeros for each shape.

    >>> fe.zeros([(2,), (1, 1)])
    (tensor([0., 0.]), tensor([[0.]]))
    """
    results = _empty("zeros", shapes, _widest(dtype, out), device)
    return _finished("zeros", FUNCTIONS["zero_"](results), requires_grad, out)


def ones(
    shapes: Any,
    *,
    dtype: DType = None,
    device: Device = None,
    requires_grad: bool = False,
    out: Any = None,
) -> Any:
    """A tensor of ones for each shape."""
    results = _empty("ones", shapes, _widest(dtype, out), device)
    return _finished("ones", FUNCTIONS["fill_"](results, 1), requires_grad, out)


def full(
    shapes: Any,
    fill_value: Any,
    *,
    dtype: DType = None,
    device: Device = None,
    requires_grad: bool = False,
    out: Any = None,
) -> Any:
    """A tensor for each shape, filled with a scalar."""
    keys, (value,) = normalise("full", ["fill_value"], [True], [fill_value])
    results = _empty("full", shapes, _widest(dtype, out) or _dtype_of(value), device)
    fill_value = keyed(keys, value)
    return _finished("full", FUNCTIONS["fill_"](results, fill_value), requires_grad, out)


def eye(
    sizes: Any,
    *,
    dtype: DType = None,
    device: Device = None,
    requires_grad: bool = False,
    out: Any = None,
) -> Any:
    """An identity matrix for each size, which is a number or a pair of rows and columns."""
    keys, sizes = _shapes(sizes)
    dtype = _widest(dtype, out)
    pairs = [tuple(n) if isinstance(n, (tuple, list)) else (n, n) for n in sizes]
    if not all([len(pair) == 2 for pair in pairs]):
        raise TypeError("foreach.eye: each of sizes must be a number or a pair")
    made = None
    if _is_direct(dtype, device):
        options = list(chain(*pairs)), dtype or torch.get_default_dtype()
        made = native.routine("eye", (), (), options, (), True)
    results = _completed("eye", made, pairs, lambda n: torch.eye(*n, dtype=dtype, device=device))
    return _finished("eye", keyed(keys, results), requires_grad, out)


def empty_like(
    self: Any,
    *,
    dtype: DType = None,
    device: Device = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Any:
    """An uninitialised tensor like each one."""
    results = _empty_like("empty_like", self, dtype, device, memory_format)
    return _finished("empty_like", results, requires_grad)


def zeros_like(
    self: Any,
    *,
    dtype: DType = None,
    device: Device = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Any:
    """A tensor of zeros like each one."""
    results = _empty_like("zeros_like", self, dtype, device, memory_format)
    return _finished("zeros_like", FUNCTIONS["zero_"](results), requires_grad)


def ones_like(
    self: Any,
    *,
    dtype: DType = None,
    device: Device = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Any:
    """A tensor of ones like each one."""
    results = _empty_like("ones_like", self, dtype, device, memory_format)
    return _finished("ones_like", FUNCTIONS["fill_"](results, 1), requires_grad)


def full_like(
    self: Any,
    fill_value: Any,
    *,
    dtype: DType = None,
    device: Device = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Any:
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
        return list(function([tuple(islice(remaining, rank)) for rank in ranks], *rest, **named))

    def directly(function: Any, *arguments: Any, **named: Any) -> Any:
        return list(function(*arguments, **named))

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
        kernel = functools.partial(from_shapes if shapes in arguments else directly, function)
        define_composite(f"{function.__name__}({arguments}, {options}", kernel)


_register()
