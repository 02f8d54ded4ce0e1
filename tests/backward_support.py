"""A model with the awkward kinds of parameter, and two runs of it to compare."""

import torch
from format_support import make
from support import assert_same
from torch import nn

import torch_foreach as fe


class Network(nn.Module):
    """Its embedding is tied, one layer runs twice, one weight is unused and one frozen."""

    def __init__(self, call=lambda layer, x: layer(x)):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm, self.call = nn.Embedding(70, 64), nn.BatchNorm1d(64), call
        self.first, self.twice, self.last = (nn.Linear(64, 64) for _ in range(3))
        self.last.weight = self.first.weight
        self.unused = nn.Parameter(torch.ones(3))
        self.frozen = nn.Parameter(torch.rand(64), requires_grad=False)

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens)) * self.frozen
        for layer in (self.first, self.twice, self.twice):
            x = self.call(layer, x).tanh()
        return (self.last(x) @ self.embedding.weight.T).float().logsumexp(1).mean()


def batch(seed):
    return torch.randint(70, (6,), generator=torch.Generator().manual_seed(seed))


def pair_of_runs(name, dtype=torch.float32, offloads=False, averaged=None, call=None, **common):
    """Two models with their optimisers. With `offloads`, the first is an `Offload`."""

    def run(offloads):
        model = (Network(call) if call else Network()).to(dtype)
        params = list(model.parameters())
        groups = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.02}]
        options = common | {"lr": 0.01, "ema": fe.EMA(model, 0.5, parameters=averaged)}
        if offloads:
            return model, fe.optim.Offload(groups, lambda *a, **k: make(name, *a, **k), **options)
        return model, make(name, groups, **options)

    return run(offloads), run(False)


def assert_same_run(ours, theirs):
    states = [
        (model.state_dict(), optimizer.state_dict()["state"], optimizer.ema.state_dict())
        for model, optimizer in (ours, theirs)
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert ours[1].state_dict()["param_groups"] == theirs[1].state_dict()["param_groups"]
    if ours[1].grad_norm is not None or theirs[1].grad_norm is not None:
        assert_same([ours[1].grad_norm], [theirs[1].grad_norm])
