"""What the examples share: one update written three ways, and a fair race between them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import torch_foreach as fe

TITLES = {"default": "torch.optim", "fused": "torch.optim, fused", "ours": "torch_foreach"}


@dataclass
class Run:
    """One contender's training run."""

    contender: str
    scores: list[float] = field(default_factory=list)  # one for each turn
    update_seconds: float = 0.0
    total_seconds: float = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, with its time counted as the update's."""

        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.update_seconds += time.perf_counter() - start
            return result

        return call

    def clip_and_adamw(
        self, model: nn.Module, max_norm: float, **settings: Any
    ) -> Callable[[], None]:
        """The update, to call after `backward()`. Nothing else differs between contenders."""
        params = list(model.parameters())
        if self.contender == "ours":
            optimizer = fe.optim.AdamW(params, max_grad_norm=max_norm, **settings)
        elif self.contender == "fused":
            optimizer = torch.optim.AdamW(params, fused=True, **settings)
        else:
            optimizer = torch.optim.AdamW(params, **settings)
        foreach = True if self.contender == "fused" else None

        def update() -> None:
            start = time.perf_counter()
            if self.contender != "ours":
                nn.utils.clip_grad_norm_(params, max_norm, foreach=foreach)
            optimizer.step()
            self.update_seconds += time.perf_counter() - start
            optimizer.zero_grad()

        return update


def race(
    train: Callable[[Run], Iterator[tuple[int, float]]],
    score: str,
    quiet: bool = False,
    titles: dict[str, str] = TITLES,
    update: str = "clip + AdamW",
) -> dict[str, Run]:
    """Trains once for each contender. They take turns, so that a drifting machine slows all alike.

    `train` yields its step count and a score: once when it is set up, then after each turn. The
    set-up is not timed, nor is a first turn on a spare model, which pays PyTorch's one-off costs.
    """
    say = (lambda _: None) if quiet else lambda text: print(text, flush=True)
    say(f"{score}:\n{'step':>8}" + "".join(f"{title:>21}" for title in titles.values()))
    for contender in titles:
        spare = train(Run(contender))
        next(spare), next(spare)
    runs = {contender: Run(contender) for contender in titles}

    def turns(run: Run) -> Iterator[int]:
        start = None
        for step, value in train(run):
            if start is not None:
                run.total_seconds += time.perf_counter() - start
            run.scores.append(value)
            yield step
            start = time.perf_counter()

    for step, *_ in zip(*map(turns, runs.values()), strict=True):
        say(f"{step:8}" + "".join(f"{run.scores[-1]:21.4f}" for run in runs.values()))
    say(summary(runs, titles, update))
    return runs


def summary(runs: dict[str, Run], titles: dict[str, str], update: str) -> str:
    """The update has a column if it was timed."""
    columns = {
        update: {name: run.update_seconds for name, run in runs.items()},
        "end to end": {name: run.total_seconds for name, run in runs.items()},
    }
    columns = {head: seconds for head, seconds in columns.items() if seconds["ours"]}
    lines = [f"\n{'':20}" + "".join(f"{head:>14}" for head in columns)]
    for name, title in titles.items():
        lines.append(f"{title:20}" + "".join(f"{x[name]:12.3f} s" for x in columns.values()))
    for name in [name for name in titles if name != "ours"]:
        gains = "".join(f"{x[name] / x['ours']:13.2f}x" for x in columns.values())
        lines.append(f"{'gain over ' + name:20}{gains}")
    return "\n".join(lines)
