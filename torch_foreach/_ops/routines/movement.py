"""flatten, unflatten, flip, pad and take."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from ..._core.arguments import integers, rebuilt, tensor_lists
from ..api import FUNCTIONS
from ..glossary import explained
from ..library import delivered
from ..types import Results, Scalars, Tensors
from .base import Routine
from .creation import ones_like


class _Flatten(Routine):
    arguments = "Tensor[] self, ScalarType? dtype=None"
    returns = "Tensor"
    entrywise = False

    def reference(self, entries: Any, *arguments: Any) -> Iterator[Tensor]:
        xs, dtype = arguments
        if not xs:
            yield torch.empty(0, dtype=dtype)
        dtype = dtype or functools.reduce(torch.promote_types, [x.dtype for x in xs])
        yield torch.cat([x.reshape(-1).to(xs[0].device, dtype) for x in xs])

    def backward(self, grads: Any, results: Any, wanted: Any, *arguments: Any) -> Any:
        xs = arguments[0]
        if grads[0] is None:
            return [[None] * len(xs)]
        parts = grads[0].split([math.prod(x.shape) for x in xs])
        return [[part.reshape(x.shape).to(x.device) for part, x in zip(parts, xs, strict=True)]]


class _Unflatten(Routine):
    arguments = "Tensor flat, Tensor[] like"
    entrywise = False

    def reference(self, entries: Any, *arguments: Any) -> Iterator[Tensor]:
        (flat,), like = arguments
        ends = list(accumulate([x.numel() for x in like], initial=0))
        if flat.shape != (ends[-1],):
            raise RuntimeError(
                f"flat has shape {tuple(flat.shape)}, but like has {ends[-1]} elements"
            )
        for e in entries:
            part = flat[ends[e] : ends[e + 1]].reshape(like[e].shape)
            # Made from `part`, the result shares any batch that vmap has given it.
            strides = torch.empty_like(like[e]).stride()
            yield part.new_empty_strided(
                part.shape, strides, dtype=like[e].dtype, device=like[e].device
            ).copy_(part)

    def backward(self, grads: Any, results: Any, wanted: Any, *arguments: Any) -> Any:
        (flat,) = arguments[0]
        parts = [
            torch.zeros(y.shape, dtype=flat.dtype, device=flat.device) if grad is None else grad
            for grad, y in zip(grads, results, strict=True)
        ]
        return [[flatten(parts, flat.dtype).to(flat.device)]]


class _Flip(Routine):
    arguments = "Tensor[] self, int[] dims"

    def reference(self, entries: Any, *arguments: Any) -> Iterator[Tensor]:
        xs, dims = arguments
        return (xs[e].flip(dims) for e in entries)

    def backward(self, grads: Any, results: Any, wanted: Any, *arguments: Any) -> Any:
        return [flip(grads, arguments[1])]


class _Pad(Routine):
    arguments = "Tensor[] self, int[] pad, Scalar value=0"

    def reference(self, entries: Any, *arguments: Any) -> Iterator[Tensor]:
        xs, amounts, value = arguments
        return (torch.constant_pad_nd(xs[e], amounts, value) for e in entries)

    def backward(self, grads: Any, results: Any, wanted: Any, *arguments: Any) -> Any:
        return [pad(grads, [-amount for amount in arguments[1]])]


class _Take(Routine):
    arguments = "Tensor[] self, Tensor[] index"
    saves = ("index",)

    def reference(self, entries: Any, *arguments: Any) -> Iterator[Tensor]:
        xs, indices = arguments
        return (torch.take(xs[e], indices[e]) for e in entries)

    def backward(self, grads: Any, results: Any, wanted: Any, *arguments: Any) -> Any:
        rows = zip(grads, *arguments, strict=True)
        return [[grad.new_zeros(x.shape).put_(index, grad, True) for grad, x, index in rows]]


_FLATTEN, _UNFLATTEN = _Flatten("flatten"), _Unflatten("unflatten")
_FLIP, _PAD, _TAKE = _Flip("flip"), _Pad("pad"), _Take("take")


@explained
def flatten(
    self: Tensors, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Packs the list into one 1-D tensor, each entry in row-major order.

    Its dtype is `dtype`, or else that of a float `out`, or else what the entries promote to.

    >>> fe.flatten([torch.ones(2), torch.zeros(1, 2)], torch.bfloat16)
    tensor([1., 1., 0., 0.], dtype=torch.bfloat16)
    """
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"foreach.flatten: dtype must be a torch.dtype, not {dtype!r}")
    if out is None:
        return _FLATTEN((self,), (dtype,))[0]
    if not isinstance(out, Tensor):
        raise TypeError(f"foreach.flatten: out must be a tensor, not {type(out).__name__}")
    if dtype is None and not out.is_floating_point() and not out.is_complex():
        return _FLATTEN((self,), (None,), [out])[0]  # which refuses to cast floats down to it
    return _FLATTEN((self,), (dtype or out.dtype,), [out])[0]


@explained
def unflatten(flat: Tensor, like: Tensors, *, out: Tensors | None = None) -> Results:
    """Copies a 1-D tensor into tensors with the shapes, dtypes and formats of `like`.

    `unflatten(flat, params, out=params)` loads it into a model.
    """
    if not isinstance(flat, Tensor):
        raise TypeError(f"foreach.unflatten: flat must be a tensor, not {type(flat).__name__}")
    return _UNFLATTEN(([flat], like), (), out)


@explained
def flip(self: Tensors, dims: int | Sequence[int], *, out: Tensors | None = None) -> Results:
    """Reverses each tensor along `dims`."""
    return _FLIP((self,), (integers("flip", "dims", dims),), out)


@explained
def pad(
    self: Tensors,
    pad: Sequence[int],
    mode: Literal["constant"] = "constant",
    value: Scalars | None = None,
    *,
    out: Tensors | None = None,
) -> Results:
    """Pads with a constant. `pad` has the amounts before and after each dimension, last first.

    A negative amount crops.

    >>> fe.pad([torch.ones(2)], (1, 0), value=7)
    (tensor([7., 1., 1.]),)
    """
    if mode != "constant":
        raise NotImplementedError(f"foreach.pad: mode must be 'constant', not {mode!r}")
    amounts = integers("pad", "pad", pad)
    if value is None or isinstance(value, (int, float, complex)):
        return _PAD((self,), (amounts, 0 if value is None else value), out)
    structure, (tensors,) = tensor_lists("pad", ["self"], [self])
    padded = _PAD((rebuilt(structure, tensors),), (amounts, 0))
    inside = rebuilt(structure, _PAD((ones_like(tensors, dtype=torch.bool),), (amounts, 0)))
    results = FUNCTIONS["where"](inside, padded, FUNCTIONS["fill"](padded, value))
    return delivered("pad", results, out)


@explained
def take(self: Tensors, index: Tensors, *, out: Tensors | None = None) -> Results:
    """The elements at each entry's int64 `index`, counted in row-major order, as `torch.take`."""
    return _TAKE((self, index), (), out)
