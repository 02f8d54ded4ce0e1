"""Keeps counts on the device, so that a CUDA graph can hold a step, or the device can skip one."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._backends import cuda
from .._core.private_torch import mark_static
from . import _rounding
from ._formats import COUNT

if TYPE_CHECKING:
    from ._base import FusedOptimizer
    from ._collect import Job, Pending


def settle(optimizer: "FusedOptimizer", everywhere: bool = False) -> None:
    """Moves the counts of the capturable groups, or of all, beside their parameters."""
    for group in optimizer.param_groups:
        if not (everywhere or group.get("capturable")):
            continue
        params = [param for param in group["params"] if param.is_cuda]
        for param in params:
            state = optimizer.state.get(param, {})
            for key in state.keys() & {*optimizer.scalar_state, COUNT}:
                if isinstance(state[key], Tensor):
                    state[key] = cuda.beside(state[key], param)
        for key in group.keys() & {*optimizer.shared_state, "rounding_step"} if params else ():
            group[key] = cuda.beside(torch.as_tensor(group[key]), params[0])
        if group.get("capturable") and params:
            # `mode="reduce-overhead"` writes only to tensors that are known to stay where they are.
            averages = getattr(optimizer._ema, "_averages", {})
            for held in (group, averages, *(optimizer.state.get(x, {}) for x in params)):
                mark_static(x for x in held.values() if isinstance(x, Tensor))


def is_on_device(jobs: list["Job"]) -> bool:
    """Whether all the parameters are ordinary CUDA tensors."""
    params = [param for _, (lists, _) in jobs for param in lists[0]]
    return all([param.is_cuda and type(param) in cuda.PLAIN_TYPES for param in params])


def is_settled(optimizer: "FusedOptimizer", jobs: list["Job"]) -> bool:
    keys = (*optimizer.scalar_state, COUNT)
    return all([x.is_cuda for _, (_, own) in jobs for key in keys for x in own.get(key, ())])


def check(optimizer: "FusedOptimizer", jobs: list["Job"], pending: "Pending") -> None:
    """For a step that is being captured: raises if its replays would not be further steps."""
    label = f"foreach.{type(optimizer).__name__}: a CUDA graph"
    if pending.added:
        raise RuntimeError(f"{label} would clear new state in each replay; take one step before")
    counts = [own[_rounding.COUNT] for _, (_, own) in jobs if _rounding.COUNT in own]
    can_draw = all(isinstance(x[0] if isinstance(x, tuple) else x, Tensor) for x in counts)
    if not (can_draw and is_settled(optimizer, jobs)):
        raise RuntimeError(
            f"{label} cannot advance counts that are on the CPU; pass capturable=True, and take "
            "one step before"
        )
