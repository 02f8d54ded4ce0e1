"""Second-order MAML on sine waves, with a learned inner learning rate for each tensor.

The inner step is one differentiable call, `fe.sub(weights, grads, alpha=rates)`. Gradients flow
through it to the initial weights and to the rates, and match those of a plain loop.
"""

import argparse
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import torch_foreach as fe

Tensors = Sequence[Tensor]
InnerStep = Callable[[Tensors, Tensors, Tensor], Tensors]
TASKS, SHOTS, INNER_STEPS = 4, 10, 2


def list_step(weights: Tensors, grads: Tensors, rates: Tensor) -> Tensors:
    return fe.sub(weights, grads, alpha=rates)


def loop_step(weights: Tensors, grads: Tensors, rates: Tensor) -> Tensors:
    return [w - rate * g for w, g, rate in zip(weights, grads, rates, strict=True)]


def initial() -> tuple[list[Tensor], Tensor]:
    """The weights of a 1-40-40-1 network, and an inner learning rate for each."""
    layers = nn.ModuleList([nn.Linear(1, 40), nn.Linear(40, 40), nn.Linear(40, 1)])
    weights = list(layers.parameters())
    return weights, torch.full((len(weights),), 0.01, requires_grad=True)


def waves(count: int) -> Tensor:
    """For each task, two sets of points on one wave: one to adapt to, and one to be tested on."""
    amplitude = torch.empty(count, 1, 1, 1).uniform_(0.1, 5)
    phase = torch.empty(count, 1, 1, 1).uniform_(0, math.pi)
    x = torch.empty(count, 2, SHOTS, 1).uniform_(-5, 5)
    return torch.stack([x, amplitude * (x + phase).sin()], dim=2)


def error(weights: Tensors, x: Tensor, y: Tensor) -> Tensor:
    x = nn.functional.linear(x, *weights[0:2]).relu()
    x = nn.functional.linear(x, *weights[2:4]).relu()
    return nn.functional.mse_loss(nn.functional.linear(x, *weights[4:6]), y)


def meta_loss(weights: Tensors, rates: Tensor, tasks: Tensor, step: InnerStep) -> Tensor:
    """The mean error on each task after adapting to it."""
    errors = []
    for seen, unseen in tasks:
        adapted = weights
        for _ in range(INNER_STEPS):
            grads = torch.autograd.grad(error(adapted, *seen), adapted, create_graph=True)
            adapted = step(adapted, grads, rates)
        errors.append(error(adapted, *unseen))
    return torch.stack(errors).mean()


def gap_to_loop(weights: Tensors, rates: Tensor, tasks: Tensor) -> float:
    """The largest relative difference between a meta-gradient and the plain loop's."""
    ours, plain = (
        torch.autograd.grad(meta_loss(weights, rates, tasks, step), [*weights, rates])
        for step in (list_step, loop_step)
    )
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(ours, plain, strict=True))


def train(steps: int = 1000) -> list[float]:
    """The error on held-out waves after adapting to them, as meta-training goes on."""
    torch.manual_seed(0)
    (weights, rates), held_out = initial(), waves(32)
    print(f"Meta-gradients are within {gap_to_loop(weights, rates, held_out):.0e} of the loop's.")
    optimizer = fe.optim.Adam(
        [{"params": weights}, {"params": [rates], "lr": 1e-4}], lr=3e-3, max_grad_norm=10.0
    )
    errors = []
    for step in range(steps + 1):
        if step > 0:
            optimizer.zero_grad()
            meta_loss(weights, rates, waves(TASKS), list_step).backward()
            optimizer.step()
        if step % 100 == 0 or step == steps:
            errors.append(meta_loss(weights, rates, held_out, list_step).item())
            shown = " ".join(f"{rate:.4f}" for rate in rates.tolist())
            print(f"step {step:5}: held-out error {errors[-1]:.3f}, rates {shown}", flush=True)
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    train(parser.parse_args().steps)
