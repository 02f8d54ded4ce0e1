"""Trains a model that FSDP2 shards over several processes, with clipping, EMA and a checkpoint.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/sharded.py --checkpoint run

Run it again, with any number of processes, and it goes on from that checkpoint.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_foreach as fe


def loss_on(model: nn.Module, seed: int) -> Tensor:
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(seed))
    return nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
    )
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    # Both come after sharding, so that their state is sharded as the parameters are.
    ema = fe.EMA(model, decay=0.9)
    optimizer = fe.optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0, ema=ema)

    def state(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "ema": ema.state_dict(), "step": step}

    start = 0
    if options.checkpoint and options.checkpoint.exists():
        saved = state(start)
        dcp.load(saved, checkpoint_id=options.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        ema.load_state_dict(saved["ema"])
        start = saved["step"]

    end = start + options.steps
    for step in range(start + 1, end + 1):
        optimizer.zero_grad()
        loss = loss_on(model, seed=step * ranks + rank)
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}, norm {optimizer.grad_norm.item():.3f}")

    with ema.applied(), torch.no_grad():
        loss = loss_on(model, seed=0)
    if rank == 0:
        print(f"after step {end}, the averaged model's loss is {loss.item():.3f}")
    if options.checkpoint:
        dcp.save(state(end), checkpoint_id=options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
