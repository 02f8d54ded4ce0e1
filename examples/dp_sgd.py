"""Trains a small classifier with each sample's gradient clipped, and noise added, as in DP-SGD.

It shows the arithmetic alone. A guarantee of privacy also needs Poisson sampling, an accountant
and a secure source of noise.
"""

import argparse
import functools
from collections.abc import Iterator

import torch
from comparison import Run, race
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap

import torch_foreach as fe

TITLES = {"loop": "PyTorch's loop", "ours": "torch_foreach"}
BATCH, FEATURES, CLASSES, STEPS_IN_A_TURN = 64, 32, 4, 25


@torch.no_grad()
def private_step(
    params: list[Tensor], per_sample: list[Tensor], lr: float, bound: float, noise: float
) -> None:
    rows = [grad.reshape(len(grad), -1) for grad in per_sample]  # one for each sample
    norms = torch.stack(fe.norm(rows, dim=1)).norm(dim=0)
    shares = (bound / (norms + 1e-6)).clamp(max=1)[None]
    total = fe.flatten(fe.mm([shares] * len(rows), rows))
    total.add_(torch.randn_like(total), alpha=noise * bound)
    fe.sub_(params, fe.unflatten(total, params), alpha=lr / len(norms))


@torch.no_grad()
def private_step_loop(
    params: list[Tensor], per_sample: list[Tensor], lr: float, bound: float, noise: float
) -> None:
    norms = torch.stack([x.reshape(len(x), -1).norm(dim=1) for x in per_sample]).norm(dim=0)
    shares = (bound / (norms + 1e-6)).clamp(max=1)
    for param, grad in zip(params, per_sample, strict=True):
        total = torch.tensordot(shares, grad, dims=1)
        param.sub_(total.add_(torch.randn_like(total), alpha=noise * bound), alpha=lr / len(norms))


def network() -> nn.Module:
    hidden = [x for _ in range(3) for x in (nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh())]
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), *hidden, nn.Linear(64, CLASSES))


def gradients(model: nn.Module, x: Tensor, labels: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each parameter's gradient for each sample, and the samples' losses."""

    def loss(params: dict[str, Tensor], x: Tensor, label: Tensor) -> Tensor:
        return nn.functional.cross_entropy(functional_call(model, params, x), label)

    params = {name: param.detach() for name, param in model.named_parameters()}
    grads, losses = vmap(grad_and_value(loss), in_dims=(None, 0, 0))(params, x, labels)
    return list(grads.values()), losses


def train(run: Run, steps: int) -> Iterator[tuple[int, float]]:
    torch.manual_seed(0)
    model, generator = network(), torch.Generator().manual_seed(0)
    params, teacher = list(model.parameters()), torch.randn(FEATURES, CLASSES)
    update = run.timed(private_step if run.contender == "ours" else private_step_loop)
    for step in range(steps + 1):
        x = torch.randn(BATCH, FEATURES, generator=generator)
        per_sample, losses = gradients(model, x, (x @ teacher).argmax(1))
        if step > 0:
            update(params, per_sample, lr=0.1, bound=1.0, noise=1.0)
        if step % STEPS_IN_A_TURN == 0 or step == steps:
            yield step, losses.mean().item()


def compare(steps: int = 300, quiet: bool = False) -> dict[str, Run]:
    training = functools.partial(train, steps=steps)
    return race(training, "Loss on the latest batch", quiet, TITLES, "private step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    compare(parser.parse_args().steps)
