"""A user's program, for `mypy --strict`. That reports an `ignore` that is not needed, so each line
that has one is a mistake that must be caught."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import assert_type

import torch_foreach as fe

Tuple = tuple[Tensor, ...]
Dict = dict[str, Tensor]


@fe.fuse
def step(param: Tensor, grad: Tensor, *, lr: float, decay: Any = 0, nesterov: bool = False) -> None:
    param -= lr * grad


@fe.fuse
def shares(x: Tensor, *, power: Any) -> Tensor:
    return x.pow(power) / fe.list_sum(x)


@fe.fuse
def moments(x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    return x + y, x * z


@fe.fuse
def masked(x: Tensor, mask: Tensor | None = None) -> Tensor:
    return -x if mask is None else x * mask


@fe.fuse
def bare(param, grad, *, lr):  # type: ignore[no-untyped-def]
    param -= lr * grad


def mistakes(model: torch.nn.Module, xs: list[Tensor], ys: list[Tensor]) -> None:
    fe.optim.AdamW(model.parameters(), max_grad_nrom=1.0)  # type: ignore[call-arg]
    fe.optim.AdamW(model.parameters(), rounding="stochastc")  # type: ignore[arg-type]
    fe.add(xs)  # type: ignore[call-overload]
    fe.lerp_(xs, ys)  # type: ignore[call-overload]
    step(xs, ys, lr=0.1, nestrov=True)  # type: ignore[call-overload]

    step(xs, ys)  # type: ignore[call-overload]
    step(xs, lr=0.1)  # type: ignore[call-overload]
    bare(xs, ys, rl=0.1)  # type: ignore[call-overload]
    shares(xs, powr=2)  # type: ignore[call-overload]
    fe.optim.Muon(xs, master_bits=16)  # type: ignore[arg-type]
    fe.optim.Adagrad(xs, cautious=True)  # type: ignore[call-arg]
    fe.optim.Offload(xs, fe.optim.AdamW, max_grad_nrom=1.0)  # type: ignore[call-overload]
    fe.mul(xs, "2")  # type: ignore[arg-type]
    fe.cast(xs, torch.int8, rounding="stochastc")  # type: ignore[call-overload]


def lists(model: torch.nn.Module, xs: list[Tensor], grads: list[Tensor | None]) -> None:
    assert_type(fe.add(xs, xs, alpha=[1, 2.0]), Tuple)
    assert_type(fe.add(model.parameters(), scalar=1), Tuple)
    assert_type(fe.lerp_(xs, grads, weights=xs), list[Tensor])
    assert_type(fe.neg(grads), tuple[Tensor | None, ...])
    assert_type(fe.pow(2, xs), Tuple)
    assert_type(fe.norm(xs, stack=True), Tensor)
    assert_type(fe.frexp(xs)[0], torch.return_types.frexp)
    assert_type(fe.zeros([(2, 3), (4,)]), Tuple)
    assert_type(fe.softmax(x for x in xs), Tuple)
    assert_type(fe.normal_(xs, std=0.1), list[Tensor])
    assert_type(fe.average([xs, xs], [1, 2]), Tuple)
    assert_type(fe.clip_grad_norm_(model.parameters(), 1.0), Tensor)


def containers(model: torch.nn.Module, nested: dict[str, Dict], pair: tuple[Tensor, Dict]) -> None:
    weights = fe.weights(model)
    assert_type(fe.sub(weights, model.state_dict()), Dict)
    assert_type(fe.norm(dict(model.named_parameters())), Dict)
    assert_type(fe.unflatten(fe.flatten(weights), weights), Dict)
    assert_type(fe.ones({"w": (2, 3)}), Dict)
    assert_type(fe.average(iter([weights]), out=weights), Dict)
    assert_type(fe.average({"a": weights}, {"a": 1}), Dict)
    assert_type(fe.mul(nested, 2), dict[str, Dict])
    assert_type(fe.cast(pair, torch.float16), tuple[Tensor, Dict])
    assert_type(fe.total_norm(nested), Tensor)


def fused(model: torch.nn.Module, xs: list[Tensor], nested: dict[str, Dict]) -> None:
    step(model.parameters(), xs, lr=0.1, decay=[0, 0.1])
    bare(xs, xs, lr=0.1)
    print(bare(xs, xs, lr=0.1)[0])
    assert_type(step.program(xs, xs, lr=0.1).passes, int)
    assert_type(shares(xs, power=[1, 2]), Tuple)
    assert_type(shares(nested, power=2), dict[str, Dict])
    assert_type(moments(fe.weights(model), xs, xs), tuple[Dict, ...])
    assert_type(masked(xs), Tuple)
    assert_type(masked(xs, xs), Tuple)


def optimisers(model: torch.nn.Module, xs: list[Tensor]) -> None:
    ema = fe.EMA(model)
    adamw = fe.optim.AdamW(xs, 1e-3, ema=ema, rounding="stochastic", cautious=True, capturable=True)
    assert_type(adamw.step(lambda: xs[0]), Tensor)
    fe.optim.Adafactor(xs, state_dtype="8bit", master_bits=24, capturable=True)
    fe.optim.Offload(xs, fe.optim.AdamW, lr=1e-4, master_bits=32).step()
    fe.optim.Offload(xs, torch.optim.SGD, ema=ema, lr=0.1)


class SignMomentum(fe.optim.FusedOptimizer):
    rule = step

    def __init__(self, params: list[Tensor], lr: float = 1e-3, **common: Any) -> None:
        super().__init__(params, {"lr": lr}, **common)
