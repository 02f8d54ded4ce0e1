"""Saves data/offload_pickle.pt.gz, as make.py does the other samples. It is never made again.

PYTHONPATH=RELEASE:tests python -m stored.make_offload OUT
"""

import copy
import gzip
import sys
from pathlib import Path

import torch
from stored.recipes import network, train

import torch_foreach as fe


def offload_pickle():
    model = network(torch.bfloat16)
    options = {"lr": 0.125, "master_bits": 32, "max_grad_norm": 0.5, "ema": fe.EMA(model, 0.75)}
    optimizer = fe.optim.Offload(model.parameters(), fe.optim.AdamW, **options)
    train(model, optimizer, [1, 2, 3])
    sample = {"pickled": copy.deepcopy((model, optimizer)), "steps": [4, 5]}
    sample["state"] = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, sample["steps"])
    sample["masters"] = {name: optimizer.master_weight(x) for name, x in model.named_parameters()}
    return sample | {"averages": optimizer.ema.state_dict()["averages"]}


if __name__ == "__main__":
    print("sampling", fe.__file__)
    with gzip.open(Path(sys.argv[1]) / "offload_pickle.pt.gz", "wb") as file:
        torch.save(offload_pickle(), file)
