"""`cast`: conversions with a choice of rounding, saturation, and the formats that have no dtype."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import key_of, rebuilt, tensor_lists
from .._tracing.fuse import kernel
from .._tracing.symbol import apply
from .glossary import explained
from .library import define_composite, delivered
from .random import draw_seed, noise
from .types import Results, Tensors

FLOAT4 = torch.float4_e2m1fn_x2


class _Format(NamedTuple):
    epsilon: float
    smallest: float  # subnormal
    highest: float


def _format(dtype: Any) -> _Format:
    if dtype == "tf32":
        return _Format(2.0**-10, 2.0**-136, (2 - 2.0**-10) * 2.0**127)
    if dtype == FLOAT4:
        return _Format(0.5, 0.5, 6.0)
    info = torch.finfo(dtype)
    return _Format(info.eps, info.smallest_normal * info.eps, info.max)


def _to_grid(x: Any, target: _Format, rounding: str, key: Any) -> Any:
    """A value of the target format, still in x's own dtype."""
    if rounding == "stochastic":
        return apply("round_stochastic", x, noise(x, key), target.epsilon, target.smallest)
    gap = apply("spacing", x, target.epsilon, target.smallest)
    if rounding == "nearest":
        return (x / gap).round() * gap
    rounded = (x / gap).trunc() * gap
    return torch.where(x.isinf(), x, rounded.clamp(-target.highest, target.highest))


def _to_integer(x: Any, dtype: torch.dtype, saturate: Any, is_float: bool) -> Any:
    if not saturate:
        return x.to(dtype)
    info = torch.iinfo(dtype)
    low = max(info.min, -info.max) if saturate == "symmetric" else info.min
    if not is_float:
        return x.long().clamp(low, info.max).to(dtype)
    x = (x.double() if info.bits > 16 else x).nan_to_num(0.0)
    if info.bits < 64:
        return x.clamp(low, info.max).to(dtype)
    return torch.where(x >= 2.0**63, info.max, torch.where(x <= -(2.0**63), low, x.long()))


@kernel
def _cast(
    x: Any, *, dtype: Any, rounding: str, saturate: Any, is_float: bool, seed: Any, entry: Any
) -> Any:
    if dtype == torch.bool or (dtype != "tf32" and (dtype.is_complex or dtype == torch.float64)):
        return x.to(dtype)
    x = x.emit("widen", x)
    if dtype != "tf32" and not dtype.is_floating_point:
        if is_float and rounding == "stochastic":
            x = _to_grid(x, _Format(0.0, 1.0, 0.0), rounding, seed + entry)
        return _to_integer(
            x.round() if is_float and rounding == "nearest" else x, dtype, saturate, is_float
        )
    target = _format(dtype)
    if not is_float and (saturate or rounding != "nearest" or dtype == "tf32"):
        x = x.double()
    if saturate:
        x = x.clamp(-target.highest, target.highest)
    if rounding != "nearest" or dtype == "tf32":
        x = _to_grid(x, target, rounding, seed + entry)
    return x.to(torch.float32 if dtype == "tf32" else dtype)


@kernel
def _pack(even: Any, odd: Any, *, rounding: str, seed: Any, entry: Any) -> Any:
    def code(x: Any, key: Any) -> Any:
        x = (x.emit("widen", x) * 1.0).nan_to_num(0.0).clamp(-6.0, 6.0)
        size = _to_grid(x, _format(FLOAT4), rounding, key).abs()
        negative = x.like(1).copysign(x) < 0
        return torch.where(size < 2, 2 * size, (size + 2).clamp(max=7)) + 8 * negative

    return (code(even, seed + entry) + 16 * code(odd, ~(seed + entry))).to(torch.uint8)


@kernel
def _unpack(half: Any, packed: Any, *, shift: Any) -> None:
    nibble = packed >> shift
    code = (nibble & 7).float()
    size = torch.where(code < 4, code / 2, torch.where(code == 7, 6.0, code - 2))
    half.copy_(torch.where((nibble & 8) != 0, -size, size))


def _unpacked(tensors: list[Tensor]) -> list[Tensor]:
    packed = [torch.atleast_1d(x.view(torch.uint8)) for x in tensors]
    floats = [x.new_empty((*x.shape[:-1], 2 * x.shape[-1]), dtype=torch.float32) for x in packed]
    for half in (0, 1):
        _unpack([x[..., half::2] for x in floats], packed, shift=4 * half)
    return floats


@explained
def cast(
    self: Tensors,
    dtype: torch.dtype | Literal["tf32"],
    rounding: Literal["nearest", "zero", "stochastic"] = "nearest",
    saturate: bool | Literal["symmetric"] = False,
    *,
    generator: torch.Generator | None = None,
    out: Tensors | None = None,
) -> Results:
    """Converts each tensor to `dtype`, or to "tf32", which is kept as float32.

    `rounding` holds for integers too: "zero" is what `Tensor.to` does there. With `saturate`,
    values out of range become the nearest finite one, and NaN becomes 0 in an integer; "symmetric"
    holds int8 to ±127. `torch.float4_e2m1fn_x2` packs pairs along the last dimension, the first of
    each in the low bits, and always saturates.

    >>> fe.cast([torch.tensor([1.5, -200.0])], torch.int8, saturate="symmetric")
    (tensor([   2, -127], dtype=torch.int8),)
    """
    if not isinstance(dtype, torch.dtype) and dtype != "tf32":
        raise TypeError(f"foreach.cast: dtype must be a torch.dtype or 'tf32', not {dtype!r}")
    if rounding not in ("nearest", "zero", "stochastic"):
        raise ValueError(f"foreach.cast: rounding cannot be {rounding!r}")
    if saturate not in (False, True, "symmetric"):
        raise ValueError(f"foreach.cast: saturate cannot be {saturate!r}")
    structure, (tensors,) = tensor_lists("cast", ["self"], [self])
    for entry, x in enumerate(tensors):
        if dtype == FLOAT4 and x.dtype != FLOAT4 and (x.dim() == 0 or x.shape[-1] % 2):
            raise RuntimeError(
                f"foreach.cast: self{key_of(structure, entry)} has shape {tuple(x.shape)}, but "
                "float4 packs pairs along the last dimension"
            )

    seed = draw_seed(generator) if rounding == "stochastic" else 0
    kinds = [
        "packed" if x.dtype == FLOAT4 else "float" if x.is_floating_point() else "" for x in tensors
    ]
    results: list[Any] = [None] * len(tensors)
    for kind in ("float", "", "packed"):
        entries = [entry for entry, own in enumerate(kinds) if own == kind]
        if not entries:
            continue
        group = [tensors[entry] for entry in entries]
        group = _unpacked(group) if kind == "packed" else group
        common = {"rounding": rounding, "seed": seed, "entry": entries}
        if dtype == FLOAT4:
            halves = ([x[..., half::2] for x in group] for half in (0, 1))
            converted = [x.view(FLOAT4) for x in _pack(*halves, **common)]
        else:
            saturate = saturate if isinstance(saturate, str) else bool(saturate)
            converted = _cast(group, dtype=dtype, saturate=saturate, is_float=bool(kind), **common)
        for entry, result in zip(entries, converted, strict=True):
            results[entry] = result
    return delivered("cast", rebuilt(structure, tuple(results)), out)


def _registered_cast(
    self: list[Tensor],
    dtype: torch.dtype,
    rounding: Any = "nearest",
    saturate: bool = False,
    *,
    symmetric: bool = False,
    tf32: bool = False,
) -> Results:
    return cast(self, "tf32" if tf32 else dtype, rounding, "symmetric" if symmetric else saturate)


define_composite(
    'cast(Tensor[] self, ScalarType dtype, str rounding="nearest", bool saturate=False, *, '
    "bool symmetric=False, bool tf32=False) -> Tensor[]",
    _registered_cast,
)
