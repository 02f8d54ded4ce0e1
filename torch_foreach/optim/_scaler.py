"""GradScaler's fused protocol: for one step, it sets `grad_scale` and `found_inf` on an optimiser
that has `_step_supports_amp_scaling`, and leaves it to unscale the gradients and to skip."""

from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.amp import GradScaler

from .._backends import cuda
from .._core.private_torch import SCALER_METHODS, is_step_observed, is_wrapped_by_scheduler
from .._ops.api import FUNCTIONS
from ._collect import stored_gradients
from ._gate import inverse_of
from ._update import is_built_in

if TYPE_CHECKING:
    from ._base import FusedOptimizer

# A wrapper that forwards attributes would keep the scale to itself. Lightning would refuse to
# clip, and show its hooks scaled gradients.
_MISLED_ASKERS = ("__getattr__", "__getattribute__", "_optimizer_handles_unscaling")


def is_spoken(optimizer: "FusedOptimizer", asker: FrameType) -> bool:
    """Not if any code but ours could then see scaled gradients, or a step that is to be skipped."""
    kind = type(optimizer)
    methods = kind.options, kind.initial_state, kind.rule_for
    return all(map(is_built_in, methods)) and reaches_step_unseen(optimizer, asker)


def reaches_step_unseen(optimizer: torch.optim.Optimizer, asker: FrameType) -> bool:
    scaler = asker.f_locals.get("self")
    # A subclass, such as FSDP's, may tell other ranks of an overflow in a method that is not run.
    is_plain_scaler = not isinstance(scaler, GradScaler) or all(
        getattr(type(scaler), name) is getattr(GradScaler, name) for name in SCALER_METHODS
    )
    return (
        is_plain_scaler
        and asker.f_code.co_name not in _MISLED_ASKERS
        and is_built_in(type(optimizer).step)
        and ("step" not in vars(optimizer) or is_wrapped_by_scheduler(optimizer.step))
        and not (is_step_observed(optimizer, by_profiler=False) or hasattr(optimizer, "grad_scale"))
        and not optimizer.defaults.get("differentiable")
    )


def scale_for_the_pass(optimizer: "FusedOptimizer") -> Tensor | None:
    """None if the gradients are unscaled: by the user, or here, for a tensor subclass. In float16
    that would lose small ones."""
    scale = getattr(optimizer, "grad_scale", None)
    if scale is None:
        return None
    scale, grads = scale.reshape(()), stored_gradients(optimizer.param_groups)
    if all(type(x) in cuda.PLAIN_TYPES or x.dtype == torch.float16 for x in grads):
        return scale
    unscale(optimizer, scale)
    return None


def unscale_sparse(optimizer: "FusedOptimizer", scale: Tensor) -> None:
    """After a step, whose pass has had copies of them."""
    grads = [x for x in stored_gradients(optimizer.param_groups) if x.layout != torch.strided]
    if grads:
        FUNCTIONS["mul_"](grads, inverse_of(scale))


def unscale(optimizer: "FusedOptimizer", scale: Tensor) -> None:
    FUNCTIONS["mul_"](stored_gradients(optimizer.param_groups), inverse_of(scale))


def unscaled_norm(grads: Sequence[Tensor], scale: Tensor) -> Tensor:
    # A scale grows until some element overflows, and their norm would do so sooner. One entry in
    # float64 keeps the total in it.
    wide = FUNCTIONS["total_norm"]([*grads, grads[0].new_zeros(1, dtype=torch.float64)])
    is_double = any(x.dtype == torch.float64 for x in grads)
    return (wide * inverse_of(scale).to(wide.device)).to(wide.dtype if is_double else torch.float32)
