"""Clipping and AdamW on parameters that two processes shard, as FSDP2 does."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import torch_foreach as fe

from .harness import OURS, Contenders, Result, parameters

CASE, RANKS = "sharded clip + AdamW", 2
TARGETS = {"lora_r8": "3x", "mobilenet_v2": "3x", "resnet50": ""}


def contenders(workload: str, mesh: DeviceMesh) -> Contenders:
    def shard(x: torch.Tensor) -> torch.Tensor:
        return distribute_tensor(x.detach(), mesh, [Shard(0)], src_data_rank=None)

    params = []
    for whole in parameters(workload):
        params.append(torch.nn.Parameter(shard(whole)))
        params[-1].grad = shard(whole.grad)
    settings = {"lr": 1e-5, "weight_decay": 0.01}

    def pytorch(foreach: bool | None) -> Any:
        optimizer = torch.optim.AdamW(params, fused=True, **settings)
        clip = torch.nn.utils.clip_grad_norm_
        return lambda: (clip(params, 1.0, foreach=foreach), optimizer.step())

    return {
        OURS: fe.optim.AdamW(params, max_grad_norm=1.0, **settings).step,
        "fused": pytorch(foreach=None),
        "fused+foreach": pytorch(foreach=True),
    }


def in_lockstep(functions: Contenders, rounds: int = 9, calls: int = 5) -> dict[str, float]:
    """As `interleaved`, but the number of calls is fixed: every rank must make the same."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            function()
            dist.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(values) for name, values in samples.items()}


def measure(rank: int, store: str, workloads: list[str], results: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    for workload in workloads:
        seconds = in_lockstep(contenders(workload, mesh))
        if rank == 0:
            results.put(seconds)
    dist.destroy_process_group()


def run(wanted: Any) -> Iterator[Result]:
    workloads = [workload for workload in TARGETS if wanted(CASE, workload)]
    if not workloads:
        return
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (f"{folder}/store", workloads, results), RANKS)
    for workload in workloads:
        yield Result(CASE, workload, results.get(), TARGETS[workload])
