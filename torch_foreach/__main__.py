"""`python -m torch_foreach`: what is installed, and how it compares with PyTorch here."""

import argparse
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import torch_foreach as fe

from ._build.command import build
from ._core.native import native

Call = Callable[[], object]

_LISTS = ((1000, 256), (200, 8192), (20, 500_000))  # entries, and elements in each
_SECONDS_FOR_A_ROW = 0.4


def _versions() -> dict[str, object]:
    return {
        "torch_foreach": fe.__version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "instruction set": native.instruction_set(),
        "threads": torch.get_num_threads(),
    }


def _parameters(values: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    params = [value.clone() for value in values]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


def _contests(entries: int, size: int) -> Iterator[tuple[str, Call, Call]]:
    """Each op's name, PyTorch's call for whole lists, and ours."""
    xs, ys = ([torch.randn(size) for _ in range(entries)] for _ in range(2))
    yield "add_", partial(torch._foreach_add_, xs, ys), partial(fe.add_, xs, ys)
    yield "total_norm", partial(torch.nn.utils.get_total_norm, xs), partial(fe.total_norm, xs)
    theirs = torch.optim.AdamW(_parameters(xs, ys), fused=True)
    yield "AdamW.step", theirs.step, fe.optim.AdamW(_parameters(xs, ys)).step


def _median_seconds(calls: Sequence[Call]) -> list[float]:
    """Times the calls in turns, so that a busy moment slows them all alike."""

    def seconds(call: Call) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    for call in calls:  # the first call allocates state, and traces
        call()
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS_FOR_A_ROW
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([seconds(call) for call in calls])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _report() -> None:
    for key, value in _versions().items():
        print(f"{key:<17}{value}")
    print("\nMedian time of a call on float32 tensors. PyTorch runs its foreach or fused version.")
    print(f"{'op':<12}{'list':>14}{'PyTorch':>13}{'torch_foreach':>15}{'speed-up':>10}")
    for entries, size in _LISTS:
        for name, *calls in _contests(entries, size):
            theirs, ours = _median_seconds(calls)
            times = f"{theirs * 1e6:>10,.0f} us{ours * 1e6:>12,.0f} us{theirs / ours:>9.1f}x"
            print(f"{name:<12}{f'{entries:,} x {size:,}':>14}{times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torch_foreach",
        description="Says what is installed, and compares it with PyTorch on this machine.",
    )
    parser.add_argument(
        "command",
        nargs="?",
        choices=["build"],
        help="instead, compile the module for the installed version of torch",
    )
    if parser.parse_args().command == "build":
        print(f"Built {build()} for torch {torch.__version__}")
    else:
        _report()


if __name__ == "__main__":
    main()
