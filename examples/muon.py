"""Trains the same small transformer with AdamW and with Muon, and plots loss against wall time."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from formats import HELD_OUT, TRAINING
from transformer import Transformer, batches

import torch_foreach as fe

STEPS_IN_A_TURN = 25
Curve = list[tuple[float, float]]  # seconds of training, and the held-out loss


def adamw(model: Transformer) -> torch.optim.Optimizer:
    return fe.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1, max_grad_norm=1.0)


def muon(model: Transformer) -> torch.optim.Optimizer:
    """The blocks' matrices get Muon. Their vectors, the embeddings and the head get AdamW."""
    inner = set(model.blocks.parameters())
    groups = [
        {"params": [p for p in model.parameters() if p in inner]},
        {"params": [p for p in model.parameters() if p not in inner], "use_muon": False},
    ]
    return fe.optim.Muon(groups, 3e-3, adjust_lr_fn="match_rms_adamw", max_grad_norm=1.0)


OPTIMIZERS = {"AdamW": adamw, "Muon": muon}


def train(name: str, steps: int) -> Iterator[tuple[float, float]]:
    torch.manual_seed(0)
    model, data = Transformer(layers=2), batches(32, 0, TRAINING)
    optimizer, held_out, seconds = OPTIMIZERS[name](model), next(batches(256, 0, HELD_OUT)), 0.0
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    for step in range(1, steps + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(next(data)).backward()
        optimizer.step()
        schedule.step()
        seconds += time.perf_counter() - start
        if step % STEPS_IN_A_TURN == 0 or step == steps:
            yield seconds, model(held_out).item()


def compare(steps: int) -> dict[str, Curve]:
    """They take turns, so that a drifting machine slows both alike."""
    turns = list(zip(*(train(name, steps) for name in OPTIMIZERS), strict=True))
    curves = {name: [turn[at] for turn in turns] for at, name in enumerate(OPTIMIZERS)}
    for name, curve in curves.items():
        print(f"{name}: held-out loss {curve[-1][1]:.3f} after {curve[-1][0]:.1f} s")
    return curves


def plot(curves: dict[str, Curve], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained", facecolor="white")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), label=name)
    axes.set(xlabel="seconds of training", ylabel="held-out loss")
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "muon"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--plot", type=Path, default=Path("muon.svg"), help="it needs matplotlib")
    options = parser.parse_args()
    plot(compare(options.steps), options.plot)
