"""Creation, movement, random and row ops against the loop, and PyTorch under accelerate()."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_foreach as fe

from .harness import OURS, SHAPES, WORKLOADS, Contenders, Result, interleaved, parameters, tensors

Pair = tuple[Callable[[], object], Callable[[], object]]  # ours, and the loop


def alike(name: str, single: Any, *options: Any) -> Callable[[list[Tensor]], Pair]:
    return lambda xs: (
        functools.partial(getattr(fe, name), xs, *options),
        lambda: [single(x, *options) for x in xs],
    )


def from_shapes(name: str, *options: Any) -> Callable[[list[Tensor]], Pair]:
    return lambda xs: alike(name, getattr(torch, name), *options)([x.shape for x in xs])


def eye(xs: list[Tensor]) -> Pair:
    sizes = [(len(x), x.numel() // len(x)) for x in xs]
    return lambda: fe.eye(sizes), lambda: [torch.eye(*size) for size in sizes]


def copy(xs: list[Tensor], view: Callable[[Tensor], Tensor]) -> Pair:
    sources = [view(x) for x in xs]
    targets = [torch.zeros(x.shape) for x in sources]
    return lambda: fe.copy_(targets, sources), lambda: list(map(Tensor.copy_, targets, sources))


def flatten(xs: list[Tensor]) -> Pair:
    return lambda: fe.flatten(xs), lambda: torch.cat([x.reshape(-1) for x in xs])


def unflatten(xs: list[Tensor]) -> Pair:
    flat, sizes = fe.flatten(xs), [x.numel() for x in xs]
    return (
        lambda: fe.unflatten(flat, xs),
        lambda: [part.view_as(x).clone() for part, x in zip(flat.split(sizes), xs, strict=True)],
    )


def take(xs: list[Tensor]) -> Pair:
    indices = [torch.randint(x.numel(), (x.numel() // 4,)) for x in xs]
    return lambda: fe.take(xs, indices), lambda: list(map(torch.take, xs, indices))


def rms_norm(xs: list[Tensor]) -> Pair:
    weights = [torch.rand(x.shape[-1]) for x in xs]
    return (
        lambda: fe.rms_norm(xs, weight=weights),
        lambda: [F.rms_norm(x, w.shape, w) for x, w in zip(xs, weights, strict=True)],
    )


def mm(xs: list[Tensor]) -> Pair:
    lefts = [x.view(len(x), -1) for x in xs]
    rights = [torch.rand(x.shape[1], 8) for x in lefts]
    return lambda: fe.mm(lefts, rights), lambda: list(map(torch.mm, lefts, rights))


def reversed_dims(x: Tensor) -> Tensor:
    return x.permute(*reversed(range(x.dim())))


CASES: dict[str, Callable[[list[Tensor]], Pair]] = {
    "zeros": from_shapes("zeros"),
    "full": from_shapes("full", 0.5),
    "eye": eye,
    "zeros_like": alike("zeros_like", torch.zeros_like),
    "empty_like": alike("empty_like", torch.empty_like),
    "copy_ transposed": functools.partial(copy, view=reversed_dims),
    "copy_ sub-sampled": functools.partial(copy, view=lambda x: x[..., ::2]),
    "copy_ broadcast": functools.partial(copy, view=lambda x: x[:1].expand_as(x)),
    "flatten": flatten,
    "unflatten": unflatten,
    "flip": alike("flip", torch.flip, (-1,)),
    "pad": alike("pad", F.pad, (1, 2)),
    "take": take,
    "uniform_": alike("uniform_", Tensor.uniform_),
    "normal_": alike("normal_", Tensor.normal_),
    "dropout": alike("dropout", F.dropout, 0.1),
    "softmax": alike("softmax", torch.softmax, -1),
    "softmax dim 0": alike("softmax", torch.softmax, 0),
    "rms_norm": rms_norm,
    "mm": mm,
}
TARGETS = {(case, "lora_r8"): "2x" for case in CASES} | {(case, "resnet50"): "1x" for case in CASES}
TARGETS |= {
    ("mm", "lora_r8"): "1.2x",
    ("normal_", "resnet50"): "2x",
    ("copy_ transposed", "matrices"): "2x",
}


def accelerated(workload: str) -> dict[str, float]:
    """The kernels come and go between turns, outside the timed calls."""
    step = torch.optim.AdamW(parameters(workload), lr=1e-5, foreach=True).step
    contenders: Contenders = {OURS: step, "stock": step}
    return interleaved(contenders, within={OURS: fe.accelerate})


def run(wanted: Any) -> Iterator[Result]:
    for workload in SHAPES:
        for case, make in CASES.items():
            if (case, workload) in TARGETS and wanted(case, workload):
                contenders = dict(zip((OURS, "loop"), make(tensors(workload)), strict=True))
                yield Result(case, workload, interleaved(contenders, 7), TARGETS[case, workload])
    for workload in WORKLOADS:
        if wanted("accelerate() AdamW", workload):
            target = "2x" if workload == "lora_r8" else "1x"
            yield Result("accelerate() AdamW", workload, accelerated(workload), target)
