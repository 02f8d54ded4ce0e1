"""Parameters and runs that the tests of storage formats share."""

import struct

import torch
from support import sample

import torch_foreach as fe

# Small, packed with a ragged last block, packed by rows, and empty.
SHAPES = [(5, 7), (4099,), (65, 64), (0,)]
FORMATS = {
    "master 32": (torch.bfloat16, {"master_bits": 32}),
    "8-bit": (torch.float32, {"state_dtype": "8bit"}),
    "master 24, 8-bit": (torch.bfloat16, {"master_bits": 24, "state_dtype": "8bit"}),
    "float16 master 24, 8-bit": (torch.float16, {"master_bits": 24, "state_dtype": "8bit"}),
}


class Belief(fe.optim.FusedOptimizer):
    """A user's own rule, with no count, and with a state that starts at something else."""

    wide_state = ("slow",)

    def __init__(self, params, lr=1e-3, **common):
        super().__init__(params, {"lr": lr}, **common)

    @fe.fuse
    def rule(param, grad, mean, spread, slow, *, lr):
        mean.copy_(0.9 * mean + 0.1 * grad)
        spread.mul_(0.99).add_(0.01 * (grad - mean) ** 2)
        slow.lerp_(grad, 1e-4)
        param *= 1 - lr / 10
        param -= lr * (mean + slow) / (spread.sqrt() + 1e-8)

    def initial_state(self, key, param, group):
        return super().initial_state(key, param, group) + (key == "spread")


def make(name, params, **options):
    if name == "Belief":
        return Belief(params, **options)
    own = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5}, "Adam": {"amsgrad": True}}
    return getattr(fe.optim, name)(params, **own.get(name, {}) | options)


def parameters(dtype, shapes=SHAPES):
    """The same values in any dtype."""
    torch.manual_seed(0)
    values = [(sample(shape) / 8).bfloat16().half() for shape in shapes]
    return [torch.nn.Parameter(x.to(dtype)) for x in values]


def gradient(shape):
    return sample(shape).bfloat16().half()


def train(optimizer, steps, step=None, put=lambda grad, param: grad):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for seed in steps:
        torch.manual_seed(100 + seed)
        for param in params:
            param.grad = put(gradient(param.shape).to(param.dtype), param)
        (step or optimizer.step)()
    return [optimizer.master_weight(param) for param in params]


def distance(found, expected, start=0):
    """Relative to how far `expected` has moved."""
    found, expected = found.double(), expected.double()
    return ((found - expected).norm() / (expected - start).norm()).item()


def decoded(blocks):
    """The layout in docs/formats.md, in Python's own arithmetic."""

    def bits(x):
        return struct.unpack("<I", struct.pack("<f", x))[0]

    values = []
    for header, *codes in struct.iter_unpack("<I32b", bytes(blocks.flatten().tolist())):
        shift, scale = header % 32, header - header % 32
        for code in codes:
            below = 127 - code if shift >= 8 else bits(127) - bits(abs(code))
            is_zero = code == (-128 if shift >= 8 else 0)
            (size,) = struct.unpack(
                "<f", struct.pack("<I", 0 if is_zero else scale - (below << shift))
            )
            values.append(-size if shift < 8 and code < 0 else size)
    return torch.tensor(values, dtype=torch.float32)
