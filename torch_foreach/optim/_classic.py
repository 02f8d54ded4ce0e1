"""The other optimisers of `torch.optim`, with the same arguments and state."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._tracing.fuse import fuse
from . import _storage
from ._base import Params
from ._common import BuiltIn, Counter, Scalar, cautiously, decayed, is_off, rounding_once
from ._keywords import Cautious, Common, Rowwise
from ._options import Group, checked


@rounding_once
def sgd(
    param: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor | None,
    *,
    first: float,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float | None,
    nesterov: bool,
    cautious: bool = False,
) -> None:
    grad = decayed(param, grad, lr, weight_decay)
    if momentum_buffer is not None:
        # `first` is 1 when the buffer is new: it then starts as the gradient itself.
        momentum_buffer.mul_(momentum).add_(grad, alpha=1 - dampening * (1 - first))
        update = grad + momentum * momentum_buffer if nesterov else momentum_buffer
        grad = cautiously(update, grad, cautious)
    param -= lr * grad


class SGD(BuiltIn):
    """`torch.optim.SGD`: `param -= lr * grad`, with optional momentum."""

    rule = sgd
    accepts_sparse = _equals_dense_step = True

    def __init__(
        self,
        params: Params,
        lr: Scalar = 0.001,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Scalar = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **common: Unpack[Cautious],
    ) -> None:
        super().__init__(params, checked(locals()), **common)

    def state_keys(self, group: Group) -> tuple[str, ...]:
        return () if is_off(group["momentum"]) else ("momentum_buffer",)

    def steps_rows(self, group: Group) -> bool:
        is_plain = is_off(group["momentum"]) and is_off(group["weight_decay"])
        return is_plain and self._rule.is_built_in  # a subclass's may move any row


@rounding_once
def asgd(
    param: Tensor,
    grad: Tensor,
    ax: Tensor,
    *,
    step: Counter,
    eta: Counter,
    mu: Counter,
    lr: float,
    lambd: float,
    alpha: float,
    t0: float,
    weight_decay: float | None,
) -> None:
    grad = decayed(param, grad, lr, weight_decay)
    eta.copy_(torch.where((step == 1) & (eta == 0), lr, eta))  # a trial's rate is 0
    param.mul_(1 - lambd * eta).sub_(grad, alpha=eta)
    ax.lerp_(param, mu)
    eta.copy_(lr / (1 + lambd * lr * step) ** alpha)
    mu.copy_(1 / (step - t0).clamp(min=1))


class ASGD(BuiltIn):
    """`torch.optim.ASGD`: SGD with a decaying rate, which averages its iterates in `ax`."""

    rule = asgd
    scalar_state = ("step", "eta", "mu")
    wide_state = ("ax",)

    def __init__(
        self,
        params: Params,
        lr: Scalar = 0.01,
        lambd: float = 0.0001,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: Scalar = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        fused: bool | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(params, checked(locals()), **common)

    def initial_state(self, key: str, param: Tensor, group: Group) -> Tensor:
        state = super().initial_state(key, param, group)
        return (
            state.fill_(float(group["lr"]) if key == "eta" else 1)
            if key in ("eta", "mu")
            else state
        )


@rounding_once
def adagrad(
    param: Tensor,
    grad: Tensor,
    sum: Tensor,
    *,
    step: Counter,
    lr: float,
    lr_decay: float,
    eps: float,
    weight_decay: float | None,
    rowwise: bool = False,
) -> None:
    grad = decayed(param, grad, lr, weight_decay)
    sum.add_(grad.square().mean(-1, keepdim=True)) if rowwise else sum.addcmul_(grad, grad)
    param.addcdiv_(grad, sum.sqrt() + eps, value=-lr / (1 + (step - 1) * lr_decay))


class Adagrad(BuiltIn):
    """`torch.optim.Adagrad`: `param -= lr * grad / (sqrt(sum of squared gradients) + eps)`.

    With `rowwise=True` the last dimension shares one sum, of its mean square.
    """

    rule = adagrad
    accepts_sparse = _equals_dense_step = True

    def __init__(
        self,
        params: Params,
        lr: Scalar = 0.01,
        lr_decay: float = 0,
        weight_decay: Scalar = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **common: Unpack[Rowwise],
    ) -> None:
        super().__init__(params, checked(locals()), **common)
        # The state is made now, as in PyTorch, so that it can be shared before a step.
        zeros = _storage.zeros_for(self, self.param_groups, lambda param: True)
        for group in self.param_groups:
            for param in group["params"]:
                mastered = _storage.master_dtype(self, param, group) is not None
                self.state[param] = {
                    key: _storage.new_state(self, key, param, group, zeros)
                    for key in _storage.keys_of(self, group, mastered)
                }

    def initial_state(self, key: str, param: Tensor, group: Group) -> Tensor:
        if key in self._small_keys(group):
            param = param.detach().sum(-1, keepdim=True)
        state = super().initial_state(key, param, group)
        return _filled(state, group["initial_accumulator_value"]) if key == "sum" else state

    def _small_keys(self, group: Group) -> tuple[str, ...]:
        return ("sum",) if group.get("rowwise") else ()

    def steps_rows(self, group: Group) -> bool:
        return is_off(group["weight_decay"]) and self._rule.is_built_in

    def share_memory(self) -> None:
        for state in self.state.values():
            for key in state.keys() - {"step"}:
                state[key].share_memory_()


def _filled(state: Tensor, value: float) -> Tensor:
    return state.fill_(complex(value, value) if state.is_complex() else value)


@rounding_once
def adadelta(
    param: Tensor,
    grad: Tensor,
    square_avg: Tensor,
    acc_delta: Tensor,
    *,
    step: Counter,
    lr: float,
    rho: float,
    eps: float,
    weight_decay: float | None,
) -> None:
    grad = decayed(param, grad, lr, weight_decay)
    square_avg.mul_(rho).addcmul_(grad, grad, value=1 - rho)
    delta = ((acc_delta + eps) / (square_avg + eps)).sqrt() * grad
    acc_delta.mul_(rho).addcmul_(delta, delta, value=1 - rho)
    param -= lr * delta


class Adadelta(BuiltIn):
    """`torch.optim.Adadelta`: scales the gradient by the ratio of past steps to past gradients."""

    rule = adadelta
    # Each step sets the next one's size, so errors compound.
    wide_state = ("square_avg", "acc_delta")

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: Scalar = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(params, checked(locals()), **common)


@rounding_once
def rmsprop(
    param: Tensor,
    grad: Tensor,
    square_avg: Tensor,
    momentum_buffer: Tensor | None,
    grad_avg: Tensor | None,
    *,
    step: Counter,
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float | None,
    momentum: float,
    cautious: bool = False,
) -> None:
    grad = decayed(param, grad, lr, weight_decay)
    variance = square_avg.mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
    if grad_avg is not None:
        grad_avg.lerp_(grad, 1 - alpha)
        variance = variance - grad_avg * grad_avg
    update = grad / (variance.sqrt() + eps)
    if momentum_buffer is not None:
        update = cautiously(momentum_buffer.mul_(momentum).add_(update), grad, cautious)
    param -= lr * update


class RMSprop(BuiltIn):
    """`torch.optim.RMSprop`: divides the gradient by a running root mean square."""

    rule = rmsprop
    _optional_state = ("momentum_buffer", "grad_avg")

    def __init__(
        self,
        params: Params,
        lr: Scalar = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: Scalar = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **common: Unpack[Cautious],
    ) -> None:
        super().__init__(params, checked(locals()), **common)

    def state_keys(self, group: Group) -> tuple[str, ...]:
        momentum = () if is_off(group["momentum"]) else ("momentum_buffer",)
        return ("step", "square_avg", *momentum, *(("grad_avg",) if group["centered"] else ()))

    def _cancelling_keys(self, group: Group) -> tuple[str, ...]:
        return ("square_avg", "grad_avg") if group["centered"] else ()

    def _wide_keys(self, group: Group) -> tuple[str, ...]:
        return (*super()._wide_keys(group), *self._cancelling_keys(group))


@fuse
def rprop(
    param: Tensor,
    grad: Tensor,
    prev: Tensor,
    step_size: Tensor,
    *,
    step: Counter,
    lr: float,
    shrink: float,
    grow: float,
    smallest: float,
    largest: float,
    keeps_signs: bool = False,
) -> None:
    agreement = grad * prev
    flipped = agreement < 0
    last = torch.where(step_size == 0, lr, step_size)  # a trial's rate is 0
    size = torch.where(agreement > 0, last * grow, last)
    size = torch.where(flipped, last * shrink, size).type_as(step_size)
    size = size.clamp(smallest, largest)
    step_size.copy_(size)
    prev.copy_(torch.where(flipped, 0.0, grad.sign() if keeps_signs else grad))
    param -= prev.sign() * size


class Rprop(BuiltIn):
    """`torch.optim.Rprop`: steps by the gradient's sign, further while that sign holds."""

    rule = rprop
    wide_state = ("step_size",)  # it never forgets an error

    def __init__(
        self,
        params: Params,
        lr: Scalar = 0.01,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(params, checked(locals()), **common)

    def options(self, group: Group) -> Group:
        values = (*group["etas"], *group["step_sizes"])
        options = dict(zip(("shrink", "grow", "smallest", "largest"), values, strict=True))
        # In 8 bits a small gradient could lose its sign, which is all that the next step wants.
        return options | {"lr": group["lr"], "keeps_signs": _storage.is_8bit(self, group)}

    def initial_state(self, key: str, param: Tensor, group: Group) -> Tensor:
        state = super().initial_state(key, param, group)
        return _filled(state, float(group["lr"])) if key == "step_size" else state
