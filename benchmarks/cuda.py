"""Optimiser steps on a GPU. `python -m benchmarks.cuda` runs the GPU tests, and then these."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import torch_foreach as fe

from . import report
from .harness import HERE, LIMIT, OURS, Contenders, Result, interleaved, tensors

WORKLOAD, DEVICE = "gpt2", "cuda"
CHAIN = "by default"  # ours, without generated kernels
STEPS = (
    10  # between two waits for the device, so that the host can run ahead as it does in training
)
TARGETS = {"AdamW": "1x", "NAdam": "2.5x", "RAdam": "2.5x", "Lion": "2.5x"}
LIMIT_TARGET = "1.15 limit"


def parameters() -> list[Tensor]:
    params = [torch.nn.Parameter(x.to(DEVICE)) for x in tensors(WORKLOAD)]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def foreach_lion(params: list[Tensor], lr: float) -> Callable[[], None]:
    """PyTorch has no Lion. This is one in its list ops."""
    grads, momenta = [x.grad for x in params], [torch.zeros_like(x) for x in params]

    @torch.no_grad()
    def step() -> None:
        updates = torch._foreach_lerp(momenta, grads, 1 - 0.9)
        torch._foreach_sign_(updates)
        torch._foreach_add_(params, updates, alpha=-lr)
        torch._foreach_lerp_(momenta, grads, 1 - 0.99)

    return step


def copy_limit(params: list[Tensor]) -> Callable[[], object]:
    """A flat copy that moves as many bytes as AdamW, which reads four lists and writes three."""
    source = torch.ones(sum(x.numel() for x in params) * 7 // 2, device=DEVICE)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def contenders(name: str) -> Contenders:
    params, lr = parameters(), 1e-5
    optimizer = getattr(fe.optim, name)(params, lr=lr)

    def step(generated: bool) -> None:
        with fe.cuda.use_generated_kernels(generated):
            optimizer.step()

    ours = {OURS: lambda: step(True), CHAIN: lambda: step(False)}
    if name == "AdamW":
        fused = torch.optim.AdamW(params, lr=lr, fused=True)
        return ours | {"fused": fused.step, LIMIT: copy_limit(params)}
    if name == "Lion":
        return ours | {"foreach": foreach_lion(params, lr)}
    return ours | {"foreach": getattr(torch.optim, name)(params, lr=lr, foreach=True).step}


def to_completion(functions: Contenders) -> dict[str, float]:
    """The seconds for a call, on the host or on the device, whichever holds the other up."""

    def finished(function: Callable[[], object]) -> Callable[[], None]:
        def steps() -> None:
            for _ in range(STEPS):
                function()
            torch.cuda.synchronize()

        return steps

    seconds = interleaved({name: finished(function) for name, function in functions.items()})
    return {name: total / STEPS for name, total in seconds.items()}


def run(wanted: Any) -> Iterator[Result]:
    for name, target in TARGETS.items() if torch.cuda.is_available() else ():
        case = f"CUDA {name}"
        if not wanted(case, WORKLOAD):
            continue
        seconds = to_completion(contenders(name))
        notes = {CHAIN: report.duration(seconds.pop(CHAIN))}
        yield Result(case, WORKLOAD, seconds, target, notes)
        if LIMIT in seconds:
            yield Result(f"{case}, bandwidth", WORKLOAD, seconds, LIMIT_TARGET)


def main() -> None:
    if not torch.cuda.is_available():
        print("skipped: there is no CUDA device")
        return
    if failure := subprocess.call(
        [sys.executable, "-m", "pytest", HERE.parent / "tests/backends/cuda"]
    ):
        sys.exit(failure)
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for result in run(lambda case, workload: True):
        print(report.line(result), flush=True)


if __name__ == "__main__":
    main()
