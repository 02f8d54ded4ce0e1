"""Trains a small language model in each storage format, beside float32, over several seeds.

bfloat16 has 8 significant bits, so rounding to nearest discards any step under about 1/512 of its
weight. Stochastic rounding keeps such steps on average, and master bits keep them outright.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformer import Transformer, batches

import torch_foreach as fe

FORMS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "float32": (torch.float32, {}),
    "float32, 8-bit": (torch.float32, {"state_dtype": "8bit"}),
    "bfloat16, master 32": (torch.bfloat16, {"master_bits": 32}),
    "bfloat16, master 24, 8-bit": (torch.bfloat16, {"master_bits": 24, "state_dtype": "8bit"}),
    "bfloat16, stochastic": (torch.bfloat16, {}),
    "bfloat16, to nearest": (torch.bfloat16, {"rounding": "nearest"}),
}
TRAINING, HELD_OUT = (0.0, 0.9), (0.9, 1.0)  # parts of the text
POINTS = 20


def train(dtype: torch.dtype, keywords: dict[str, Any], seed: int, steps: int, lr: float) -> Tensor:
    """The loss on held-out text, at evenly spaced steps."""
    torch.manual_seed(seed)
    model, data = Transformer(width=64, layers=2).to(dtype), batches(8, seed, TRAINING)
    optimizer = fe.optim.AdamW(model.parameters(), lr=lr, max_grad_norm=1.0, **keywords)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, lr / 10)
    held_out, losses = next(batches(256, 0, HELD_OUT)), []

    def loss_on(passages: Tensor) -> Tensor:
        # Activations stay float32, so that the runs differ only in what they store, and so that a
        # processor without bfloat16 matrix instructions is not slow.
        weights = {name: param.float() for name, param in model.named_parameters()}
        return torch.func.functional_call(model, weights, passages)

    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_on(next(data)).backward()
        optimizer.step()
        schedule.step()
        if (steps - step) % max(steps // POINTS, 50) == 0:
            losses.append(loss_on(held_out).item())
    return torch.tensor(losses)


def compare(steps: int, seeds: int, lr: float = 1e-3) -> dict[str, Tensor]:
    """For each form, the losses with a row for each seed."""
    print(f"Held-out loss after {steps} steps, by seed, and the mean:")
    curves = {}
    for name, form in FORMS.items():
        curves[name] = torch.stack([train(*form, seed, steps, lr) for seed in range(seeds)])
        last = curves[name][:, -1]
        print(f"{name:28}" + "".join(f"{x:9.4f}" for x in (*last, last.mean())), flush=True)
    return curves


def plot(curves: dict[str, Tensor], steps: int, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained", facecolor="white")
    left, right = figure.subplots(1, 2)
    for row, (name, losses) in enumerate(curves.items()):
        at = torch.linspace(0, steps, losses.shape[1] + 1)[1:]
        (line,) = left.plot(at, losses.mean(0), label=name, linewidth=1.2)
        right.plot(losses[:, -1], [row] * len(losses), "o", color=line.get_color())
    right.axvspan(*curves["float32"][:, -1].aminmax(), color="#e3e6ea")
    right.set_yticks(range(len(curves)), list(curves))
    right.invert_yaxis()
    right.set(xlabel="final loss of each seed; float32's spread is shaded")
    left.set(xlabel="step", ylabel="held-out loss, mean of the seeds")
    left.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "formats"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="an SVG file to draw; it needs matplotlib")
    options = parser.parse_args()
    found = compare(options.steps, options.seeds)
    if options.plot:
        plot(found, options.steps, options.plot)
