"""The host's share of a CUDA step, which needs no device: CPU tensors stand in for one.

They are as many as GPT-2's, and too small for their arithmetic to count. A generated kernel's
launch is left out. PyTorch's ops run on the CPU, for us and for the peer alike.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import torch_foreach as fe
from torch_foreach._core.native import native

from .harness import OURS, SHAPES, Result, interleaved

COUNT = len(SHAPES["gpt2"])
WORKLOAD = f"{COUNT} tensors"
SGD, STOCHASTIC = {"momentum": 0.9}, {"rounding": "stochastic"}
FUSED = {"AdamW": {}, "SGD": SGD, "Adagrad": {}}
CHAINED = ("NAdam", "RAdam", "Adamax", "RMSprop", "Adadelta", "ASGD", "Rprop")
GENERATED_TARGET = "2.67x"  # 0.3 ms, on a host where `fused=True` takes 0.8


@contextlib.contextmanager
def standing_in(generates: bool) -> Iterator[None]:
    """Within it, every CPU tensor but a 0-d one is taken to be on a GPU."""
    is_cuda = property(lambda x: x.dim() > 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Tensor, "is_cuda", is_cuda, create=True))
        stack.enter_context(fe.cuda.use_generated_kernels(generates))
        if generates:
            stack.enter_context(mock.patch("triton.JITFunction.run", lambda *_, **__: None))
        native.stand_in(True)
        stack.callback(native.stand_in, False)
        yield


def parameters(dtype: torch.dtype = torch.float32, count: int = COUNT) -> list[Tensor]:
    params = [torch.nn.Parameter(torch.rand(8, dtype=dtype)) for _ in range(count)]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def race(ours: Callable[[], Any], peers: dict[str, Any], generates: bool = False) -> Any:
    with standing_in(generates):
        ours()
    return interleaved({OURS: ours, **peers}, within={OURS: lambda: standing_in(generates)})


def against_pytorch(name: str, peer: str, clips: bool = False, **options: Any) -> Any:
    ours = getattr(fe.optim, name)(parameters(), **options, max_grad_norm=1.0 if clips else None)
    theirs = getattr(torch.optim, name)(params := parameters(), **options, **{peer: True})

    def clipped() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        theirs.step()

    return race(ours.step, {peer: clipped if clips else theirs.step})


def generated(moves: bool) -> Any:
    """Gradients move between two sets of tensors, each with an optimiser that shares the rest."""
    params = parameters()
    optimizers = [fe.optim.AdamW(params)]
    optimizers[0].step()
    if moves:
        twins = [torch.nn.Parameter(param.detach()) for param in params]
        optimizers.append(fe.optim.AdamW(twins))
        for param, twin in zip(params, twins, strict=True):
            twin.grad, optimizers[1].state[twin] = param.grad.clone(), optimizers[0].state[param]
    turns = itertools.cycle(optimizers)
    fused = torch.optim.AdamW(parameters(), fused=True)
    return race(lambda: next(turns).step(), {"fused": fused.step}, generates=True)


def aten_calls(count: int) -> int:
    """Those that Python makes in a stochastic bfloat16 step."""
    optimizer = fe.optim.AdamW(parameters(torch.bfloat16, count), **STOCHASTIC)
    with standing_in(False):
        optimizer.step()
        with torch.autograd.profiler.profile() as profile:
            optimizer.step()

    def is_outermost(event: Any) -> bool:
        parent = event.cpu_parent
        return parent is None or (not parent.name.startswith("aten::") and is_outermost(parent))

    events = profile.function_events
    return sum(event.name.startswith("aten::") and is_outermost(event) for event in events)


def stochastic() -> Any:
    ours = fe.optim.AdamW(parameters(torch.bfloat16), **STOCHASTIC)
    theirs = torch.optim.AdamW(parameters(torch.bfloat16), foreach=True)
    return race(ours.step, {"foreach, to nearest": theirs.step})


def run(wanted: Any) -> Iterator[Result]:
    cases: dict[str, Callable[[], Any]] = {
        **{k: lambda k=k: against_pytorch(k, "fused", **FUSED[k]) for k in FUSED},
        "clip + AdamW": lambda: against_pytorch("AdamW", "fused", clips=True),
        **{k: lambda k=k: against_pytorch(k, "foreach") for k in CHAINED},
        "AdamW, generated": lambda: generated(moves=False),
        "AdamW, generated, gradients move": lambda: generated(moves=True),
    }
    for case, measure in cases.items():
        if wanted(case, WORKLOAD):
            yield Result(
                case, WORKLOAD, measure(), GENERATED_TARGET if "generated" in case else "1x"
            )
    if wanted(case := "AdamW, stochastic bfloat16", WORKLOAD):
        calls = f"{aten_calls(COUNT)}, and {aten_calls(10 * COUNT)} for ten times the tensors"
        yield Result(case, WORKLOAD, stochastic(), "1x", {"ATen calls": calls})
