"""Optimisers that `torch.optim` does not have."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._tracing.fuse import kernel
from . import _storage
from ._base import Params
from ._common import BuiltIn, Counter, Scalar, cautiously, decayed, rounding_once
from ._formats import formatted
from ._keywords import Cautious, Common
from ._options import Group, checked


@rounding_once
def lion(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float | None,
    cautious: bool = False,
) -> None:
    decayed(param, grad, lr, weight_decay, decoupled=True)
    param -= lr * cautiously(torch.lerp(grad, exp_avg, beta1).sign(), grad, cautious)
    exp_avg.lerp_(grad, 1 - beta2)


class Lion(BuiltIn):
    """Steps by the sign of a blend of momentum and gradient (Chen et al., 2023).

    `param -= lr * (sign(beta1 * m + (1 - beta1) * grad) + weight_decay * param)`
    """

    rule = lion

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-4,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: Scalar = 0,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        **common: Unpack[Cautious],
    ) -> None:
        super().__init__(params, checked(locals()), **common)


@rounding_once
def lamb(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Counter,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float | None,
    cautious: bool = False,
) -> None:
    exp_avg.lerp_(grad, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    root = (1 - beta2**step) ** 0.5
    update = exp_avg * (root / (1 - beta1**step)) / (exp_avg_sq.sqrt() + eps * root)
    update = decayed(param, cautiously(update, grad, cautious), lr, weight_decay)
    size, reach = param.norm(), update.norm()
    # What is left of gradients that stopped is no direction.
    trusted = (size > 0) & (reach > 2**-50)
    param -= lr * torch.where(trusted, size / torch.where(trusted, reach, 1.0), 1.0) * update


class LAMB(BuiltIn):
    """AdamW's update, scaled to each tensor's own norm (You et al., 2020). It takes two passes.

    `param -= lr * norm(param) / norm(update) * update`, with a ratio of 1 if either norm is 0,
    or the update's has faded to under 2 ** -50.
    """

    rule = lamb

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: Scalar = 0.01,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        **common: Unpack[Cautious],
    ) -> None:
        super().__init__(params, checked(locals()), **common)


@rounding_once
def schedule_free(
    param: Tensor,
    grad: Tensor,
    z: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Counter,
    weight_sum: Counter,
    lr_max: Counter,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float | None,
    warmup_steps: float,
    r: float,
    weight_lr_power: float,
) -> None:
    lr = lr * step / step.clamp(min=warmup_steps)
    weight = step**r * lr_max.clamp_min_(lr) ** weight_lr_power
    weight_sum += weight
    share = weight / torch.where(weight_sum > 0, weight_sum, 1.0)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    root = (1 - beta2**step) ** 0.5
    update = decayed(param, grad * root / (exp_avg_sq.sqrt() + eps * root), lr, weight_decay)
    param.lerp_(z, share).add_(update, alpha=lr * (beta1 * (1 - share) - 1))
    z -= lr * update


def _shift(param: Any, master_low: Any, z: Any, *, weight: Any, **_: Any) -> None:
    param.lerp_(z, weight)


_SHIFT = kernel(_shift, formatted)


class AdamWScheduleFree(BuiltIn):
    """AdamW that averages its iterates, and so needs no schedule (Defazio et al., 2024).

    While training, the parameters are `y = (1 - beta1) * z + beta1 * x`, where `z` takes the steps
    and `x` is its weighted average. `eval()` puts `x` there, to evaluate or save, and `train()`
    goes back.
    """

    rule = schedule_free
    scalar_state = ("step", "weight_sum", "lr_max")
    wide_state = ("z",)

    def __init__(
        self,
        params: Params,
        lr: Scalar = 0.0025,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Scalar = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        **common: Unpack[Common],
    ) -> None:
        defaults = checked(locals())
        if betas[0] == 0:
            raise ValueError("foreach.AdamWScheduleFree: with a beta1 of 0 the average is lost")
        super().__init__(params, defaults | {"train_mode": True}, **common)

    def initial_state(self, key: str, param: Tensor, group: Group) -> Tensor:
        state = super().initial_state(key, param, group)
        if key == "z":
            return state.copy_(param)
        return state.double() if key in ("weight_sum", "lr_max") else state

    def options(self, group: Group) -> Group:
        if not group["train_mode"]:
            raise RuntimeError("foreach.AdamWScheduleFree: call train() before step()")
        return super().options(group)

    def train(self, mode: bool = True) -> None:
        for group in self.param_groups:
            if group["train_mode"] == mode:
                continue
            beta1 = group["betas"][0]
            params = [param for param in group["params"] if "z" in self.state.get(param, ())]
            weight = 1 - beta1 if mode else 1 - 1 / beta1
            with torch.no_grad():
                for param in params:
                    low = _storage.low_bits(self, param, group)
                    lows = None if low is None else [low]
                    variant = {} if low is None else _storage.master_variant(param, low)
                    _SHIFT([param], lows, [self.state[param]["z"]], weight=weight, **variant)
            group["train_mode"] = mode

    def eval(self) -> None:
        self.train(False)
