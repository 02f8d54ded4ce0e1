"""Recent variants of Adam whose rules are elementwise, or nearly."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._tracing.beyond import list_sum
from ._base import Params
from ._common import BuiltIn, Counter, Scalar, cautiously, decayed, rounding_once
from ._keywords import CautiousCapturable
from ._options import Group, checked


@rounding_once
def ademamix(
    param: Tensor,
    grad: Tensor,
    exp_avg_fast: Tensor,
    exp_avg_slow: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Counter,
    lr: float,
    beta1: Any,
    beta2: float,
    beta3: Any,
    alpha: float,
    beta3_warmup: float | None,
    alpha_warmup: float | None,
    eps: float,
    weight_decay: float | None,
    cautious: bool = False,
) -> None:
    if alpha_warmup is not None:
        alpha = alpha * step / step.clamp(min=alpha_warmup)
    if beta3_warmup is not None:  # its half-life grows evenly, from that of beta1
        share = step / step.clamp(min=beta3_warmup)
        beta3 = (1 / ((1 - share) / beta1.log() + share / beta3.log())).exp()
    decayed(param, grad, lr, weight_decay, decoupled=True)
    exp_avg_fast.lerp_(grad, 1 - beta1)
    exp_avg_slow.lerp_(grad, 1 - beta3)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    update = (
        cautiously(exp_avg_fast, grad, cautious) * (1 / (1 - beta1**step)) + alpha * exp_avg_slow
    )
    root = (1 - beta2**step) ** 0.5
    param.addcdiv_(update, exp_avg_sq.sqrt() + eps * root, value=-lr * root)


class AdEMAMix(BuiltIn):
    """AdamW with a second, slow momentum, added `alpha` times (Pagliardini et al., 2024).

    Over the warm-ups, in steps, `alpha` grows from 0 and the third beta from the first.
    """

    rule = ademamix
    wide_state = ("exp_avg_slow",)

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar, Scalar] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: Scalar = 0,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        **common: Unpack[CautiousCapturable],
    ) -> None:
        super().__init__(params, checked(locals()), **common)


@rounding_once
def adopt(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Counter,
    lr: Any,
    beta1: float,
    beta2: float,
    eps: float,
    clip_exp: float | None,
    weight_decay: float | None,
    decoupled: bool,
    cautious: bool = False,
) -> None:
    moves = step > 1  # the first step only measures the gradient
    grad = decayed(param, grad, lr * moves, weight_decay, decoupled)
    normalised = torch.where(moves, grad / exp_avg_sq.clamp(min=eps * eps).sqrt(), 0.0)
    if clip_exp is not None:
        bound = (step - 1) ** clip_exp
        normalised = normalised.clamp(-bound, bound)
    exp_avg.lerp_(normalised, 1 - beta1)
    param -= lr * cautiously(exp_avg, grad, cautious)
    exp_avg_sq.lerp_(grad * grad, 1 - beta2 * moves)


class ADOPT(BuiltIn):
    """Adam that first divides by the previous second moment (Taniguchi et al., 2024).

    The quotient is clipped to `(step - 1) ** clip_exp`, unless that is None.
    """

    rule = adopt

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.9999),
        eps: float = 1e-6,
        clip_exp: float | None = 0.333,
        weight_decay: Scalar = 0,
        decoupled: bool = False,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        **common: Unpack[CautiousCapturable],
    ) -> None:
        super().__init__(params, checked(locals()), **common)


@rounding_once
def adan(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    exp_avg_diff: Tensor,
    neg_pre_grad: Tensor,
    *,
    step: Counter,
    lr: float,
    beta1: float,
    beta2: float,
    beta3: float,
    eps: float,
    weight_decay: float | None,
    no_prox: bool,
    cautious: bool = False,
) -> None:
    change = (grad + neg_pre_grad) * (step - 1).clamp(max=1)
    ahead = grad + beta2 * change
    exp_avg.lerp_(grad, 1 - beta1)
    exp_avg_diff.lerp_(change, 1 - beta2)
    exp_avg_sq.mul_(beta3).addcmul_(ahead, ahead, value=1 - beta3)
    neg_pre_grad.copy_(-grad)
    update = cautiously(exp_avg, grad, cautious) * (1 / (1 - beta1**step))
    update = update + beta2 / (1 - beta2**step) * exp_avg_diff
    root = (1 - beta3**step) ** 0.5
    decayed(param, grad, lr, weight_decay if no_prox else None, decoupled=True)
    param.addcdiv_(update, exp_avg_sq.sqrt() + eps * root, value=-lr * root)
    if weight_decay is not None and not no_prox:
        param *= 1 / (1 + lr * weight_decay)


class Adan(BuiltIn):
    """Adam with Nesterov momentum, from the change between gradients (Xie et al., 2022)."""

    rule = adan

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar, Scalar] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: Scalar = 0,
        no_prox: bool = False,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        **common: Unpack[CautiousCapturable],
    ) -> None:
        super().__init__(params, checked(locals()), **common)


@rounding_once
def stable_adamw(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: Counter,
    lr: Any,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float | None,
    cautious: bool = False,
) -> None:
    square = grad * grad
    exp_avg.lerp_(grad, (1 - beta1) / (1 - beta1**step))  # these weights leave no bias to correct
    exp_avg_sq.lerp_(square, (1 - beta2) / (1 - beta2**step))
    lr = lr / (square / exp_avg_sq.clamp(min=eps * eps)).mean().clamp(min=1).sqrt()
    decayed(param, grad, lr, weight_decay, decoupled=True)
    param.addcdiv_(cautiously(exp_avg, grad, cautious), exp_avg_sq.sqrt() + eps, value=-lr)


class StableAdamW(BuiltIn):
    """AdamW that slows a tensor whose second moment is out of date (Wortsman et al., 2023).

    `lr` is divided by the root mean square of `grad / sqrt(v)`, if over 1. It takes two passes.
    """

    rule = stable_adamw

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: Scalar = 0.01,
        eps: float = 1e-6,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        **common: Unpack[CautiousCapturable],
    ) -> None:
        super().__init__(params, checked(locals()), **common)


@rounding_once
def prodigy(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    s: Tensor,
    p0: Tensor,
    *,
    k: Counter,
    d: Counter,
    d_max: Counter,
    d_numerator: Counter,
    lr: Any,
    beta1: float,
    beta2: float,
    beta3: float | None,
    eps: float,
    weight_decay: float | None,
    decouple: bool,
    use_bias_correction: bool,
    safeguard_warmup: bool,
    d0: float,
    d_coef: float,
    growth_rate: float,
    cautious: bool = False,
) -> None:
    size = d * lr
    if use_bias_correction:
        size = size * (1 - beta2 ** (k + 1)) ** 0.5 / (1 - beta1 ** (k + 1))
    grad = decayed(param, grad, size, None if decouple else weight_decay)
    beta3, counts = beta2**0.5 if beta3 is None else beta3, lr > 0  # a rate of 0 freezes a group
    exp_avg.lerp_(d * grad, (1 - beta1) * counts)
    exp_avg_sq.lerp_((d * grad).square(), (1 - beta2) * counts)
    s.mul_(1 - (1 - beta3) * counts).add_(
        grad, alpha=d / d0 * (d * counts if safeguard_warmup else size)
    )

    # How far the weights have come, along the gradients, bounds their distance from a solution.
    numerator = beta3 * d_numerator + list_sum((d / d0 * size * grad * (p0 - param)).sum())
    denominator = list_sum((s.abs() * counts).sum())
    moves = denominator > 0
    estimate = torch.where(moves, d_coef * numerator / denominator, 0.0)
    d_max.clamp_min_(estimate)
    grown = torch.where(d == d0, torch.maximum(d, estimate), d) * growth_rate
    d.copy_(torch.where(moves, torch.minimum(d_max, grown), d))
    d_numerator.copy_(torch.where(moves, numerator, d_numerator))
    k.add_(moves)

    decayed(param, grad, size * moves, weight_decay if decouple else None, decoupled=True)
    param.addcdiv_(
        cautiously(exp_avg, grad, cautious), exp_avg_sq.sqrt() + d * eps, value=-size * moves
    )


class Prodigy(BuiltIn):
    """Adam that finds its own step size, `d`, so `lr` can stay 1 (Mishchenko and Defazio, 2023).

    It takes two passes, with totals over all the groups between them.
    """

    rule = prodigy
    scalar_state = ()
    shared_state = ("k", "d", "d_max", "d_numerator")
    wide_state = ("s", "p0")

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1.0,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: Scalar = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = float("inf"),
        *,
        maximize: bool = False,
        **common: Unpack[CautiousCapturable],
    ) -> None:
        defaults = checked(locals())
        if not d0 > 0:
            raise ValueError(f"foreach.Prodigy: d0 must be positive, and is {d0}")
        super().__init__(params, defaults | {"d": d0, "d_max": d0}, **common)

    def initial_state(self, key: str, param: Tensor, group: Group) -> Tensor:
        state = super().initial_state(key, param, group)
        return state.copy_(param) if key == "p0" else state
