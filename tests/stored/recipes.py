"""What a release did to make the samples, and what today's code does to continue them.

Pickles name this module and its classes, so none of them may be renamed.
"""

import inspect

import torch

import torch_foreach as fe


class SignMomentum(fe.optim.FusedOptimizer):
    def __init__(self, params, lr=1e-3, beta=0.9, **common):
        super().__init__(params, {"lr": lr, "beta": beta}, **common)

    @fe.fuse
    def rule(param, grad, momentum, *, lr, beta, step):
        momentum.lerp_(grad, 1 - beta)
        param -= lr / step * momentum.sign()


def pattern(shape, phase):
    """Values that every float dtype holds, and that no random generator decides."""
    count = torch.Size(shape).numel()
    return (((torch.arange(count) * 7 + phase * 3) % 23 - 11.5) / 8).reshape(shape)


def network(dtype=torch.float32):
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    disturb(model, 0)
    return model.to(dtype)


def disturb(model, phase):
    with torch.no_grad():
        for k, x in enumerate([*model.parameters(), *model.buffers()]):
            x.copy_(pattern(x.shape, phase + k) if x.is_floating_point() else phase)


def optimizer_for(model, name, options):
    first, *rest = model.parameters()
    return getattr(fe.optim, name)([{"params": [first]}, {"params": rest, "lr": 0.25}], **options)


def train(model, optimizer, steps):
    for step in steps:
        for k, param in enumerate(model.parameters()):
            param.grad = pattern(param.shape, 5 * step + k).to(param.dtype)
        optimizer.step()
    model.zero_grad()


def follow(model, ema, steps):
    for step in steps:
        disturb(model, step)
        ema.update()


def weights(model):
    return {name: x.clone() for name, x in model.state_dict().items()}


def averages(model, ema):
    with ema.applied():
        return weights(model)


def run_graph(text, forms, tensors, numbers, written):
    """The outputs of a graph over two entries, or what it wrote."""
    if not written:
        return torch.ops.foreach.fused(text, forms, 2, tensors, numbers)
    written = [x.clone() for x in written]
    torch.ops.foreach.fused_(text, forms, 2, tensors, numbers, written)
    return written


def parameters_of(function):
    """The names that go by position, in order; those that go by keyword; and the optional ones."""
    found = inspect.signature(function).parameters.values()
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return (
        [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        [p.name for p in named if p.kind != p.POSITIONAL_ONLY],
        [p.name for p in named if p.default is not p.empty],
    )
