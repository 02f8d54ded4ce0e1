"""Gradient clipping, with the signatures of `torch.nn.utils`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import lasting, tensor_lists
from .._tracing.fuse import kernel
from .api import FUNCTIONS
from .glossary import explained
from .types import Tensors


def clip_factor(total_norm: Any, max_norm: Any) -> Any:
    return (max_norm / (total_norm.double() + 1e-6)).clamp(max=1.0)


@kernel
def _clip_grads_with_norm_(grad: Any, *, total_norm: Any, max_norm: Any) -> None:
    grad *= clip_factor(total_norm, max_norm)


def check_bound(caller: str, name: str, bound: float) -> float:
    if not bound >= 0:
        raise ValueError(f"foreach.{caller}: {name} must not be negative or NaN, and is {bound}")
    return float(bound)


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else lasting(tensors)


def _gradients(caller: str, parameters: Any) -> list[Tensor]:
    parameters = _listed(parameters)
    if type(parameters) in (list, tuple):
        try:
            return [grad for parameter in parameters if (grad := parameter.grad) is not None]
        except AttributeError:  # it holds more than tensors
            pass
    (leaves,) = tensor_lists(caller, ["parameters"], [parameters])[1]
    return [leaf.grad for leaf in leaves if leaf.grad is not None]


def _stored(grad: Tensor) -> Tensor:
    """A view of the values that a gradient holds. Those for one sparse index are added up first."""
    if grad.layout == torch.strided:
        return grad
    return (grad.copy_(grad.coalesce()) if grad.is_sparse else grad).values()


def _scale(grads: list[Tensor], max_norm: float, total_norm: Tensor) -> None:
    with torch.no_grad():
        _clip_grads_with_norm_(grads, total_norm=total_norm.reshape(()), max_norm=max_norm)


@explained
def get_total_norm(
    tensors: Tensor | Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of the tensors taken as one vector; in float32 for narrower floats."""
    with torch.no_grad():
        norm = FUNCTIONS["total_norm"](_listed(tensors), float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"foreach.get_total_norm: the total norm of order {norm_type} is non-finite "
            f"({norm.item()}); pass error_if_nonfinite=False to go on regardless"
        )
    return norm


@explained
def clip_grads_with_norm_(
    parameters: Tensor | Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scales the gradients by `min(1, max_norm / (total_norm + 1e-6))`."""
    max_norm = check_bound("clip_grads_with_norm_", "max_norm", max_norm)
    _scale(_gradients("clip_grads_with_norm_", parameters), max_norm, total_norm)


@explained
def clip_grad_norm_(
    parameters: Tensor | Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients so that their total norm is at most `max_norm`; returns it as it was."""
    max_norm = check_bound("clip_grad_norm_", "max_norm", max_norm)
    grads = _gradients("clip_grad_norm_", parameters)
    total_norm = get_total_norm(grads, norm_type, error_if_nonfinite)
    _scale(grads, max_norm, total_norm)
    return total_norm


@explained
def clip_grad_value_(
    parameters: Tensor | Tensors, clip_value: float, foreach: bool | None = None
) -> None:
    """Holds each element of each gradient within `[-clip_value, clip_value]`."""
    bound = check_bound("clip_grad_value_", "clip_value", clip_value)
    with torch.no_grad():
        grads = _gradients("clip_grad_value_", parameters)
        FUNCTIONS["clamp_"](list(map(_stored, grads)), -bound, bound)
