"""Trains a small transformer under DeepSpeed's ZeRO, with torch_foreach's AdamW as its optimiser.

    DS_ACCELERATOR=cpu torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/zero.py

ZeRO keeps a flat float32 share of the weights on each rank, and our optimiser steps that share.
"""

import argparse
import tempfile

import deepspeed
import torch
import torch.distributed as dist
from transformer import BATCH, Transformer, batches

import torch_foreach as fe

OPTIMIZERS = {
    "torch.optim": lambda params: torch.optim.AdamW(params),
    "ours": lambda params: fe.optim.AdamW(params),
    "ours, 8-bit": lambda params: fe.optim.AdamW(params, state_dtype="8bit"),
}


def start(name: str, stage: int) -> deepspeed.DeepSpeedEngine:
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": 1.0,  # ZeRO steps each share apart, so it must do the clipping
        "zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu"}},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    torch.manual_seed(0)
    model = Transformer(width=64, layers=2)
    optimizer = OPTIMIZERS[name](model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(name: str, stage: int, steps: int, folder: str) -> float:
    """The last loss of a run that is saved, and resumed by a new engine, half way."""
    engine, data = start(name, stage), batches(seed=dist.get_rank())
    for step in range(steps):
        if step == steps // 2:
            engine.save_checkpoint(folder)
            engine = start(name, stage)
            engine.load_checkpoint(folder)
        loss = engine(next(data))
        engine.backward(loss)
        engine.step()
    return loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--stage", type=int, default=2)
    options = parser.parse_args()
    deepspeed.init_distributed()
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])
        for name in OPTIMIZERS:
            loss = train(name, options.stage, options.steps, folders[0])
            if dist.get_rank() == 0:
                print(f"last loss with {name}: {loss:.5f}", flush=True)
        dist.barrier()
