"""Saves data/averaging.pt.gz: checkpoints of runs with `Averaging`, and a pickled EMA.

With the release to be sampled first on the path:
PYTHONPATH=RELEASE:tests python -m stored.make_averaging OUT
"""

import copy
import gzip
import sys
import tempfile
from pathlib import Path

import torch
from averaging_support import ADAMW, DECAY, SCHEDULE_FREE, THEIR_ADAMW, snapshot
from callbacks import test_lightning, test_transformers
from stored.recipes import averages, follow, network

import torch_foreach as fe

SETUPS = {
    "ours": (ADAMW, DECAY),
    "PyTorch's": (THEIR_ADAMW, DECAY),
    "schedule-free": (SCHEDULE_FREE, None),
}
TRAINERS_FILES = ("model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json")


def lightning_run(kind, decay, folder):
    module = test_lightning.Module(kind)
    callbacks = test_lightning.Averaging(decay), test_lightning.saving(folder)
    test_lightning.trainer_for(*callbacks).fit(module)
    checkpoint = torch.load(folder / "step=4.ckpt")
    # ModelCheckpoint's state holds this machine's paths.
    checkpoint["callbacks"] = {"Averaging": checkpoint["callbacks"]["Averaging"]}
    return {"checkpoint": checkpoint, "then": snapshot(module.net)}


def trainer_run(kind, decay, folder):
    trainer = test_transformers.trainer_for(folder, kind, test_transformers.Averaging(decay))
    trainer.train()
    files = {name: (folder / "checkpoint-3" / name).read_bytes() for name in TRAINERS_FILES}
    return {"files": files, "then": snapshot(trainer.model)}


def ema_pickle():
    model = network()
    model[0].bias.requires_grad_(False)
    ema = fe.EMA(model, 0.75)
    follow(model, ema, [1, 2, 3])
    sample = {"pickled": copy.deepcopy((model, ema)), "now": averages(model, ema), "steps": [4, 5]}
    follow(model, ema, sample["steps"])
    return sample | {"then": averages(model, ema)}


if __name__ == "__main__":
    print("sampling", fe.__file__)
    samples = {"ema": ema_pickle()}
    for tool, run in {"Lightning": lightning_run, "Trainer": trainer_run}.items():
        for name, setup in SETUPS.items():
            with tempfile.TemporaryDirectory() as folder:
                samples[tool, name] = run(*setup, Path(folder))
    with gzip.open(Path(sys.argv[1]) / "averaging.pt.gz", "wb") as file:
        torch.save(samples, file)
