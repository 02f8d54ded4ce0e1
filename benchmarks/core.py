"""The headline: add_, total_norm and AdamW on every workload, beside the memory limit."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import torch

import torch_foreach as fe

from .harness import (
    LIMIT,
    OURS,
    WORKLOADS,
    Contenders,
    Result,
    interleaved,
    memory_limit,
    parameters,
    tensors,
)

TARGETS = {  # in the order of the workloads
    "add_": "2.5x, 6x, 2.3x, 1.15 limit, 1.1 limit, 1.1 limit",
    "total_norm": "8x, 20x, 4x, 2.5x, 1.2 limit, 1.2 limit",
    "AdamW float32": "4x, 10x, 3x, 1.5x, 1.1 limit, 1.1 limit",
    "AdamW bfloat16": "4x, 10x, 3x, 1.8x, 1.4x, 1.4x",
}


def add(workload: str) -> Contenders:
    xs, ys = tensors(workload), tensors(workload)
    return {
        OURS: lambda: fe.add_(xs, ys, alpha=1e-3),
        "loop": lambda: [x.add_(y, alpha=1e-3) for x, y in zip(xs, ys, strict=True)],
        "foreach": lambda: torch._foreach_add_(xs, ys, alpha=1e-3),
        LIMIT: memory_limit(xs, 2),
    }


def total_norm(workload: str) -> Contenders:
    xs = tensors(workload)
    return {
        OURS: lambda: fe.total_norm(xs),
        "get_total_norm": lambda: torch.nn.utils.get_total_norm(xs),
        "foreach": lambda: torch.linalg.vector_norm(torch.stack(torch._foreach_norm(xs))),
        LIMIT: memory_limit(xs, 1),
    }


@functools.cache
def deepspeed_adam() -> Any:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        from deepspeed.ops.adam import DeepSpeedCPUAdam
    except ImportError:
        return None
    return DeepSpeedCPUAdam


def adamw(workload: str, dtype: torch.dtype) -> Contenders:
    params = parameters(workload, dtype)
    settings = {"lr": 1e-5, "weight_decay": 0.01}
    contenders = {
        OURS: fe.optim.AdamW(params, **settings).step,
        "default": torch.optim.AdamW(params, **settings).step,
        "foreach": torch.optim.AdamW(params, foreach=True, **settings).step,
        "fused": torch.optim.AdamW(params, fused=True, **settings).step,
        LIMIT: memory_limit(params, 4),
    }
    if deepspeed_adam():
        contenders["deepspeed"] = deepspeed_adam()(
            params, fp32_optimizer_states=False, **settings
        ).step
    return contenders


CASES = {
    "add_": add,
    "total_norm": total_norm,
    "AdamW float32": functools.partial(adamw, dtype=torch.float32),
    "AdamW bfloat16": functools.partial(adamw, dtype=torch.bfloat16),
}


def run(wanted: Any) -> Iterator[Result]:
    for case, make in CASES.items():
        for workload, target in zip(WORKLOADS, TARGETS[case].split(", "), strict=True):
            if wanted(case, workload):
                yield Result(case, workload, interleaved(make(workload), 25), target)
