"""What the tests of both callbacks share: a tiny model, and the averages that it should have."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import torch_foreach as fe

DECAY, STEPS = 0.7, 8


def network():
    """With buffers and a frozen weight."""
    torch.manual_seed(0)
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)
    layers[0].bias.requires_grad_(False)
    return nn.Sequential(*layers)


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def batches():
    return torch.randn(STEPS, 6, 4, generator=torch.Generator().manual_seed(1))


def loss_of(model, x):
    return (model(x.to(model[0].weight)) - x[:, :1].sin()).square().mean()


def snapshot(model):
    return copy.deepcopy(dict(model.state_dict()))


def unfreeze(model, step):
    """Only for a while, and not in the first steps."""
    model[3].bias.requires_grad_(step in (2, 3))
    return model


def expected(kind, decay=DECAY, warmup=True, before_step=None, skipped=None):
    """After each step of a plain loop, by its count: the weights to evaluate."""
    model, found, updates = network(), {}, 0
    optimizer = kind(trainable(model) if before_step is None else model.parameters())
    average = snapshot(model)
    for step, x in enumerate(batches(), start=1):
        if before_step is not None:
            before_step(model, step)
        getattr(optimizer, "train", lambda: None)()
        optimizer.zero_grad()
        loss_of(model, x).backward()
        if step == skipped:
            continue
        optimizer.step()
        if decay is None:
            optimizer.eval()
        for name, value in model.state_dict().items():
            if decay is None or not value.is_floating_point():
                average[name].copy_(value)
            else:
                now = min(decay, updates / (updates + 9)) if warmup else decay
                get_ema_multi_avg_fn(now)([average[name]], [value], step)
        found[step], updates = copy.deepcopy(average), updates + 1
    return found


def overflow_in(model, step):
    """Makes the gradient of that backward pass infinite."""
    passes = itertools.count(1)
    model[3].weight.register_hook(lambda grad: grad * math.inf if next(passes) == step else grad)


def adapted():
    """The network as an adapter on a large frozen model, with buffers as quantised ones have."""
    model, base = network(), nn.Sequential(nn.Linear(1, 20_000), nn.Linear(20_000, 1))
    base.register_buffer("scales", torch.rand(20_000))
    base.register_buffer("codes", torch.randint(100, (20_000,)))
    base.register_buffer("narrow", torch.rand(20_000).to(torch.float8_e4m3fn))
    return model.append(base.requires_grad_(False))


def score(weights):
    model = network().eval()
    model.load_state_dict(weights)
    return loss_of(model, batches()[0]).item()


def _schedule_free(params):
    return pytest.importorskip("schedulefree").AdamWScheduleFree(params, lr=0.05)


def _using(kind, **options):
    return lambda params: kind(params, lr=0.05, **options)


def _offloaded(params):
    return fe.optim.Offload(params, fe.optim.AdamW, lr=0.05)


ADAMW, THEIR_ADAMW = _using(fe.optim.AdamW), _using(torch.optim.AdamW)
SCHEDULE_FREE = _using(fe.optim.AdamWScheduleFree)
# The optimiser to train with, the one for the plain loop, and the decay.
each_setup = pytest.mark.parametrize(
    "kind, oracle, decay",
    [
        pytest.param(ADAMW, THEIR_ADAMW, DECAY, id="ours"),
        pytest.param(THEIR_ADAMW, THEIR_ADAMW, DECAY, id="PyTorch's"),
        pytest.param(_offloaded, THEIR_ADAMW, DECAY, id="offloaded"),
        pytest.param(SCHEDULE_FREE, _schedule_free, None, id="schedule-free"),
        pytest.param(_schedule_free, _schedule_free, None, id="their schedule-free"),
        pytest.param(SCHEDULE_FREE, _schedule_free, DECAY, id="schedule-free and an EMA"),
    ],
)
