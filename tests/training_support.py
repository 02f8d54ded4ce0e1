"""A small model, and steps on it that any optimiser can repeat."""

import io

import torch
from support import OPTIMIZERS, sample

# PyTorch's other two take only matrices, or only sparse gradients: see test_matrices.py.
SHARED = [x for x in OPTIMIZERS if hasattr(torch.optim, x) and x not in ("Muon", "SparseAdam")]


def network(dtype=torch.float64):
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 2), torch.nn.Flatten(), torch.nn.Linear(12, 2)
    ).to(dtype)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, step=None):
    for seed in steps:
        torch.manual_seed(seed)
        for param in params_of(optimizer):
            param.grad = sample(param.shape).to(param.dtype)
        (step or optimizer.step)()
    return [param.detach() for param in params_of(optimizer)]


def saved(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)
