"""Merges models by SLERP and by TIES, as loops over the tensors and as fused functions.

The models are random changes to one transformer. Both methods take each tensor by itself.
"""

import argparse
import copy
import functools
import math
from collections.abc import Iterator

import torch
from comparison import Run, race
from torch import Tensor, nn
from transformer import Transformer

import torch_foreach as fe

Weights = dict[str, Tensor]
TITLES = {"loop": "PyTorch's loop", "ours": "torch_foreach"}
TURNS = {"SLERP": 20, "TIES": 4}


@fe.fuse
def slerp_(out: Tensor, a: Tensor, b: Tensor, *, t: float) -> None:
    cos = (a * b).sum() / (a.norm() * b.norm())
    angle, is_arc = cos.acos(), cos.abs() < 0.9995  # or else parallel, or zero: take the line
    of_a = torch.where(is_arc, ((1 - t) * angle).sin() / angle.sin(), 1 - t)
    of_b = torch.where(is_arc, (t * angle).sin() / angle.sin(), t)
    out.copy_(of_a * a + of_b * b)


def merge_by_slerp(merged: nn.Module, first: nn.Module, second: nn.Module) -> None:
    slerp_(fe.weights(merged), fe.weights(first), fe.weights(second), t=0.3)


@fe.fuse
def count_from(change: Tensor, *, size: Tensor) -> Tensor:
    return (change.abs() >= size).sum()


def cutoffs(changes: Weights, density: float) -> Tensor:
    """The least size among each tensor's largest `density`. Sizes sort as their bits do, so 31
    counts over the whole list find it exactly, with no copy."""
    wanted = torch.tensor([math.ceil(density * x.numel()) for x in changes.values()])
    bits = torch.zeros(len(changes), dtype=torch.int32)
    for place in reversed(range(31)):
        trial = bits | (1 << place)
        counts = count_from(list(changes.values()), size=trial.view(torch.float32))
        bits = torch.where(torch.stack(counts) >= wanted, trial, bits)
    return bits.view(torch.float32)


@fe.fuse
def trim_(change: Tensor, *, size: Tensor) -> None:
    change.copy_(torch.where(change.abs() >= size, change, 0.0))


@fe.fuse
def add_elected_(base: Tensor, *changes: Tensor) -> None:
    sign = torch.where(sum(changes) >= 0, 1.0, -1.0)
    agreed = [(x * sign).clamp(min=0) for x in changes]
    base += sign * sum(agreed) / sum(x.sign() for x in agreed).clamp(min=1)


def merge_by_ties(base: nn.Module, models: list[nn.Module], density: float = 0.2) -> None:
    changes = [fe.sub(fe.weights(model), fe.weights(base)) for model in models]
    for change in changes:
        trim_(change, size=cutoffs(change, density))
    add_elected_(fe.weights(base), *changes)


@torch.no_grad()
def slerp_loop(merged: nn.Module, first: nn.Module, second: nn.Module, t: float = 0.3) -> None:
    for out, a, b in zip(merged.parameters(), first.parameters(), second.parameters(), strict=True):
        cos = float(torch.dot(a.flatten(), b.flatten()) / (a.norm() * b.norm()))
        of_a, of_b = 1 - t, t
        if abs(cos) < 0.9995:
            angle = math.acos(cos)
            of_a, of_b = (math.sin(share * angle) / math.sin(angle) for share in (of_a, of_b))
        torch.mul(a, of_a, out=out).add_(b, alpha=of_b)


@torch.no_grad()
def ties_loop(base: nn.Module, models: list[nn.Module], density: float = 0.2) -> None:
    for weight, *tuned in zip(*(x.parameters() for x in (base, *models)), strict=True):
        changes = (torch.stack(tuned) - weight).view(len(models), -1)
        sizes, dropped = changes.abs(), weight.numel() - math.ceil(density * weight.numel())
        changes *= sizes >= sizes.kthvalue(dropped + 1, keepdim=True).values
        agrees = changes.sign() == torch.where(changes.sum(0) >= 0, 1, -1)
        weight += ((changes * agrees).sum(0) / agrees.sum(0).clamp(min=1)).view_as(weight)


def family(width: int, layers: int) -> list[nn.Module]:
    """A base, and three changed copies."""
    torch.manual_seed(0)
    base = Transformer(width, layers)
    models = [copy.deepcopy(base) for _ in range(3)]
    for param in (param for model in models for param in model.parameters()):
        param.data += 0.01 * torch.randn_like(param)
    return [base, *models]


def merging(run: Run, method: str, given: list[nn.Module]) -> Iterator[tuple[int, float]]:
    base, *models = copy.deepcopy(given[0]), *given[1:]
    is_ours = run.contender == "ours"
    yield 0, base.positions.norm().item()
    for turn in range(1, TURNS[method] + 1):
        if method == "SLERP":
            (merge_by_slerp if is_ours else slerp_loop)(base, models[0], models[1])
        else:
            (merge_by_ties if is_ours else ties_loop)(base, models)
        yield turn, base.positions.norm().item()


def compare(method: str, layers: int = 3, quiet: bool = False) -> dict[str, Run]:
    merges = functools.partial(merging, method=method, given=family(512, layers))
    return race(merges, f"The norm of one tensor, after each merge by {method}", quiet, TITLES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=TURNS, nargs="?", default="SLERP")
    parser.add_argument("--layers", type=int, default=3)
    options = parser.parse_args()
    compare(options.method, options.layers)
