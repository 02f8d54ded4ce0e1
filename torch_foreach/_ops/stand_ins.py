"""What `accelerate(clipping=True)` puts in the place of `torch.nn.utils`' clipping functions.

As with the kernels behind `torch._foreach_*`, ours take only the calls that mean the same to both.
Any other goes to PyTorch's function, to run or be refused there.
"""

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.native import native
from .._core.private_torch import places_of_clipping, set_grad_enabled
from . import clip
from .api import FUNCTIONS

Tensors = Tensor | Iterable[Tensor]
Function = Callable[..., Any]

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [grad for parameter in parameters if (grad := parameter.grad) is not None]


def _common_dtype(tensors: list[Tensor], foreach: bool | None) -> torch.dtype | None:
    """None unless they are plain floats on the CPU, and the caller has not asked for a loop."""
    dtypes = {getattr(x, "dtype", torch.bool) for x in tensors}
    if (foreach is None or foreach) and dtypes and dtypes <= _FLOATS and native.are_plain(tensors):
        return functools.reduce(torch.promote_types, dtypes)
    return None


def _norm(
    tensors: list[Tensor],
    norm_type: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
    clip_to: float | None = None,
) -> Tensor | None:
    """In PyTorch's dtype, or None if the call is for PyTorch. It may clip them too."""
    dtype, order = _common_dtype(tensors, foreach), float(norm_type)
    # PyTorch takes a norm of norms, which for order 0 counts tensors and not elements.
    if dtype is None or not order > 0 or (order == torch.inf and 0 in map(torch.numel, tensors)):
        return None
    # On a small model, each layer of Python around these two calls costs as much as they do.
    was_enabled = torch.is_grad_enabled()
    try:
        set_grad_enabled(False)
        norm = FUNCTIONS["total_norm"](tensors, order)
        norm = norm if norm.dtype is dtype else norm.to(dtype)
        if error_if_nonfinite and not norm.isfinite():
            return None
        if clip_to is not None:
            clip._clip_grads_with_norm_(tensors, total_norm=norm, max_norm=clip_to)
        return norm
    finally:
        set_grad_enabled(was_enabled)


def get_total_norm(
    theirs: Function,
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    arguments = _listed(tensors), norm_type, error_if_nonfinite, foreach
    norm = _norm(*arguments)
    return theirs(*arguments) if norm is None else norm


def clip_grads_with_norm_(
    theirs: Function,
    parameters: Tensors,
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    parameters = _listed(parameters)
    is_ordinary = _common_dtype([*_gradients(parameters), total_norm], foreach)
    if not is_ordinary or total_norm.ndim or not float(max_norm) >= 0:
        return theirs(parameters, max_norm, total_norm, foreach)
    clip.clip_grads_with_norm_(parameters, float(max_norm), total_norm)


def clip_grad_norm_(
    theirs: Function,
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    listed, options = _listed(parameters), (norm_type, error_if_nonfinite, foreach)
    bound = float(max_norm)
    norm = _norm(_gradients(listed), *options, bound) if bound >= 0 else None
    if norm is None:
        return theirs(listed or parameters, max_norm, *options)  # it warns of an empty generator
    return norm


def clip_grad_value_(
    theirs: Function, parameters: Tensors, clip_value: float, foreach: bool | None = None
) -> None:
    parameters, bound = _listed(parameters), float(clip_value)
    grads = _gradients(parameters)
    if not _common_dtype(grads, foreach) or not all(
        0 <= bound <= torch.finfo(dtype).max for dtype in {grad.dtype for grad in grads}
    ):
        return theirs(parameters, clip_value, foreach)
    clip.clip_grad_value_(parameters, bound)


_STAND_INS = get_total_norm, clip_grads_with_norm_, clip_grad_norm_, clip_grad_value_
_REPLACED: list[tuple[ModuleType, str, Function, Function]] = []  # where, what, and by what


def _stand_in(ours: Function, theirs: Function) -> Function:
    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Code that has imported it by name still calls it after the removal.
        if not is_dynamo_compiling() and _REPLACED:
            return ours(theirs, *args, **kwargs)
        return theirs(*args, **kwargs)

    return call


def install() -> None:
    made = functools.cache(_stand_in)  # one for all the names of a function, as pickle needs
    for ours in _STAND_INS:
        for module, name in places_of_clipping(ours.__name__):
            theirs = getattr(module, name)
            _REPLACED.append((module, name, theirs, made(ours, theirs)))
            setattr(module, name, made(ours, theirs))


def remove() -> None:
    while _REPLACED:
        module, name, theirs, stand_in = _REPLACED.pop()
        if getattr(module, name) is stand_in:  # or else another library's now lies over it
            setattr(module, name, theirs)
