"""A model with the awkward kinds of parameter, two runs of it to compare, and stand-in devices."""

import torch
from format_support import make
from support import assert_same
from torch import nn
from torch.utils._pytree import tree_map_only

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


class Remote(nn.Parameter):
    """It is treated as a device's, but autograd and views work as on the CPU."""

    is_cpu = False


class Far(torch.Tensor):
    """On a device that has no streams, and whose tensors only a copy mixes with the host's."""

    copied = 0  # bytes, to the host

    @staticmethod
    def __new__(cls, x):
        layout = {"strides": x.stride(), "storage_offset": x.storage_offset(), "dtype": x.dtype}
        made = torch.Tensor._make_wrapper_subclass(cls, x.shape, device="lazy", **layout)
        made.held = x
        return made

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        is_copy = op is torch.ops.aten.copy_.default
        leaves = op is torch.ops.aten._to_copy.default and str(kwargs.get("device")) == "cpu"
        if leaves or (is_copy and not isinstance(args[0], Far)):
            Far.copied += args[0].nbytes
        assert not (kwargs or {}).get("non_blocking") and not (is_copy and any(args[2:]))
        assert is_copy or not any(type(x) is torch.Tensor and x.dim() for x in args), op
        held, kwargs = tree_map_only(Far, lambda x: x.held, (args, kwargs or {}))
        result = op(*held, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        if op._schema.is_mutable:
            return args[0] if op._schema.returns else None
        return result if leaves else tree_map_only(torch.Tensor, Far, result)


class WithFar(torch.overrides.TorchFunctionMode):
    """Within it, the host's tensors can be sent to that device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and args[1:2] == (torch.device("lazy"),):
            return args[0] if isinstance(args[0], Far) else Far(args[0].clone())
        return func(*args, **kwargs or {})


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
