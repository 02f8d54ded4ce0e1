"""Trains a small transformer in Lightning, with clipping and an average of the weights.

The other two runs use Lightning's own WeightAveraging. Needs lightning.
"""

import argparse
import functools
import itertools
import logging
from collections.abc import Callable, Iterator

import lightning
import torch
from comparison import Run, race
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from transformer import Transformer, batches

import torch_foreach as fe
from torch_foreach.callbacks.lightning import Averaging

OPTIMIZERS = {
    "default": torch.optim.AdamW,
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "ours": fe.optim.AdamW,
}
QUIET = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
SETTINGS = {"accelerator": "cpu", "max_epochs": 1} | dict.fromkeys(QUIET, False)


class Module(lightning.LightningModule):
    def __init__(self, kind: Callable[..., torch.optim.Optimizer]) -> None:
        super().__init__()
        self.model, self.kind = Transformer(), kind

    def training_step(self, passages: Tensor) -> Tensor:
        return self.model(passages)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.kind(self.parameters(), lr=1e-3)


def fit(module: Module, data: DataLoader, decay: float) -> None:
    trainer = lightning.Trainer(callbacks=[Averaging(decay)], gradient_clip_val=1.0, **SETTINGS)
    with fe.accelerate(clipping=True):
        trainer.fit(module, data)


def fit_stock(module: Module, data: DataLoader, decay: float) -> None:
    def warming_up(averages: list[Tensor], values: list[Tensor], count: Tensor) -> None:
        get_ema_multi_avg_fn(min(decay, int(count) / (int(count) + 9)))(averages, values, count)

    average = WeightAveraging(multi_avg_fn=warming_up)
    lightning.Trainer(callbacks=[average], gradient_clip_val=1.0, **SETTINGS).fit(module, data)


def train(run: Run, steps: int, runs: int, decay: float = 0.8) -> Iterator[tuple[int, float]]:
    """A turn is a whole run of a new Trainer, which goes on from the last one's average."""
    torch.manual_seed(0)
    module, data, held_out = Module(OPTIMIZERS[run.contender]), batches(), next(batches(16, seed=1))
    yield 0, module.model(held_out).item()
    for done in range(1, runs + 1):
        loader = DataLoader(list(itertools.islice(data, steps)), batch_size=None)
        (fit if run.contender == "ours" else fit_stock)(module, loader, decay)
        yield done * steps, module.model(held_out).item()


def compare(steps: int = 40, quiet: bool = False) -> dict[str, Run]:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    return race(functools.partial(train, steps=steps, runs=4), "Loss of the average", quiet)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="in each of four runs")
    compare(parser.parse_args().steps)
