"""softmax, rms_norm and mm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.arguments import integers, key_of, rebuilt, tensor_lists
from ..._tracing.fuse import kernel
from ..api import FUNCTIONS
from ..cast import cast
from ..glossary import explained
from ..types import Results, Tensors
from .base import Routine


@kernel
def _widened(x: Any) -> Any:
    return x.emit("widen", x).clone()


@kernel
def _softmax_backward(grad: Any, y: Any, total: Any) -> Any:
    return y * (grad - total)


@kernel
def _wide_square(x: Any) -> Any:
    return x.double().square()  # which neither overflows nor underflows


@kernel
def _inverse_rms(mean_square: Any, *, eps: Any, single: bool) -> Any:
    scale = (mean_square + eps).rsqrt()
    return scale.float() if single else scale


@kernel
def _rms_norm_backward(grad: Any, unit: Any, scale: Any, overlap: Any) -> Any:
    return scale * (grad - unit * overlap)


class _Softmax(Routine):
    arguments = "Tensor[] self, int dim=-1"
    saves = ("result",)

    def reference(self, entries: Any, *arguments: Any) -> Iterator[Tensor]:
        xs, dim = arguments
        return (xs[e].softmax(dim) for e in entries)

    def backward(self, grads: Any, results: Any, wanted: Any, *arguments: Any) -> Any:
        if any(y.itemsize < 4 for y in results):
            results = _widened(results)
        totals = FUNCTIONS["dot"](grads, results, dim=arguments[1], keepdim=True)
        return [_softmax_backward(grads, results, totals)]


class _RmsNorm(Routine):
    # `weight` may be empty. `ranks` says how many of each entry's last dimensions are normalised.
    arguments = "Tensor[] self, Tensor[] weight, int[] ranks, float? eps=None"
    differentiable = 2
    saves = ("self", "weight")
    per_entry = (0,)

    def reference(self, entries: Any, *arguments: Any) -> Iterator[Tensor]:
        xs, weights, ranks, eps = arguments
        for e in entries:
            if not 0 < ranks[e] <= xs[e].dim():
                raise RuntimeError(
                    f"it has {xs[e].dim()} dimensions, and {ranks[e]} are to be normalised"
                )
            yield F.rms_norm(xs[e], xs[e].shape[-ranks[e] :], weights[e] if weights else None, eps)

    def backward(self, grads: Any, results: Any, wanted: Any, *arguments: Any) -> Any:
        xs, weights, ranks, eps = arguments
        found: list[list[Any]] = [[None] * len(xs), [None] * len(weights)]
        for rank in set(ranks):
            entries = [e for e, own in enumerate(ranks) if own == rank]
            lists = [[column[e] for e in entries if column] for column in (grads, xs, weights)]
            for column, parts in zip(found, self._gradients(lists, rank, eps, wanted), strict=True):
                for entry, part in zip(entries, parts, strict=False):
                    column[entry] = part
        return found

    @staticmethod
    def _gradients(lists: Any, rank: int, eps: float | None, wanted: list[bool]) -> tuple[Any, Any]:
        grads, xs, weights = lists
        mul = FUNCTIONS["mul"]

        def mean(tensors: Any) -> Any:
            return FUNCTIONS["mean"](tensors, dim=tuple(range(-rank, 0)), keepdim=True)

        if any(x.itemsize < 4 for x in xs):
            xs, grads = _widened(xs), _widened(grads)
        epsilons = [torch.finfo(x.dtype).eps for x in xs] if eps is None else eps
        single = all(x.dtype == torch.float32 for x in xs)
        scales = _inverse_rms(mean(_wide_square(xs)), eps=epsilons, single=single)
        units = mul(xs, scales)
        of_inputs: Any = ()
        if wanted[0]:
            inner = mul(grads, weights) if weights else grads
            of_inputs = _rms_norm_backward(inner, units, scales, mean(mul(inner, units)))
        return of_inputs, mul(grads, units) if wanted[1] else ()  # autograd sums over the lines


class _MatrixProduct(Routine):
    arguments = "Tensor[] self, Tensor[] mat2"
    differentiable = 2
    saves = ("self", "mat2")

    def reference(self, entries: Any, *arguments: Any) -> Iterator[Tensor]:
        lefts, rights = arguments
        return (torch.mm(lefts[e], rights[e]) for e in entries)

    def backward(self, grads: Any, results: Any, wanted: Any, *arguments: Any) -> Any:
        lefts, rights = arguments
        return [
            self((grads, [x.t() for x in rights]), ()) if wanted[0] else None,
            self(([x.t() for x in lefts], grads), ()) if wanted[1] else None,
        ]


_SOFTMAX, _RMS_NORM, _MM = _Softmax("softmax"), _RmsNorm("rms_norm"), _MatrixProduct("mm")


@explained
def softmax(
    self: Tensors, dim: int = -1, dtype: torch.dtype | None = None, *, out: Tensors | None = None
) -> Results:
    """The softmax of each tensor along `dim`, after a cast to `dtype` if one is given."""
    (dim,) = integers("softmax", "dim", [dim])
    return _SOFTMAX((self if dtype is None else cast(self, dtype),), (dim,), out)


@explained
def rms_norm(
    self: Tensors,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Tensors | None = None,
    eps: float | None = None,
    *,
    out: Tensors | None = None,
) -> Results:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, with the mean over each tensor's last dimensions.

    Those are the ones of `normalized_shape`, or else of the entry's weight, or else the last one.

    >>> fe.rms_norm([torch.tensor([3.0, -3.0])], weight=[torch.tensor([1.0, 2.0])], eps=0)
    (tensor([ 1., -2.]),)
    """
    given = [self] if weight is None else [self, weight]
    structure, lists = tensor_lists("rms_norm", ["self", "weight"][: len(given)], given, ["weight"])
    xs, weights = lists[0], () if weight is None else lists[1]
    if weight is not None and len(weights) != len(xs):
        raise RuntimeError(
            f"foreach.rms_norm: weight has {len(weights)} entries, but self has {len(xs)}"
        )
    ranks = [w.dim() for w in weights] if weights else [1] * len(xs)
    if normalized_shape is not None:
        shape = integers("rms_norm", "normalized_shape", normalized_shape)
        ranks = [len(shape)] * len(xs)
        for entry, x in enumerate(xs):
            if x.shape[-len(shape) :] != shape:
                raise RuntimeError(
                    f"foreach.rms_norm: self{key_of(structure, entry)} has shape {tuple(x.shape)}, "
                    f"which does not end in normalized_shape {shape}"
                )
    lists = [rebuilt(structure, xs), () if weight is None else rebuilt(structure, weights)]
    return _RMS_NORM(lists, (ranks, None if eps is None else float(eps)), out)


def _autocast(x: Tensor) -> Tensor:
    device = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64 and device != "meta"
    return (
        x.to(torch.get_autocast_dtype(device))
        if eligible and torch.is_autocast_enabled(device)
        else x
    )


@explained
def mm(self: Tensors, mat2: Tensors, *, out: Tensors | None = None) -> Results:
    """The matrix product of each pair. Small products share the cores; each is ATen's own."""
    if out is None and (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        structure, lists = tensor_lists("mm", ("self", "mat2"), [self, mat2])
        self, mat2 = [rebuilt(structure, [_autocast(x) for x in tensors]) for tensors in lists]
    return _MM((self, mat2), (), out)
