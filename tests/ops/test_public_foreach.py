"""`torch.foreach`, where PyTorch has it: its spellings are ours, and `accelerate()` reaches it."""

import inspect

import pytest
import torch
from support import assert_close, each

import torch_foreach as fe

public = pytest.importorskip("torch.foreach")

OPTIONS = {
    "alpha": [0.5],
    "value": [0.5, [0.5, 2.0], torch.tensor([0.5, 2.0])],
    "ord": [1, float("inf")],
    "dtype": [None, torch.float64],
    "memory_format": [None, torch.contiguous_format],
    "non_blocking": [True],
}
LISTS_ONLY = ("inputs", "tensor1", "tensor2", "end", "src", "mat2")


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return [0.25 + torch.rand(size, size, generator=generator) / 2 for size in (2, 9)]


def spellings(name):
    """Makers of the arguments: all lists, and then each other form of one of them."""
    parameters = inspect.signature(getattr(public, name)).parameters.values()
    operands = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]

    def call(options, **others):
        return lambda: ([others.get(o, tensors(k)) for k, o in enumerate(operands)], options)

    yield call({})
    for operand in set(operands) - set(LISTS_ONLY):
        yield call({}, **{operand: 0.5})
        if operand != "input":
            yield call({}, **{operand: (0.5, 2.0)})
    if name.rstrip("_") in ("add", "mul", "div"):
        yield call({}, other=torch.tensor(0.5))
    for option in (p.name for p in parameters if p.kind == p.KEYWORD_ONLY):
        yield from (call({option: value}) for value in OPTIONS[option])


@each("name", public.__all__)
def test_its_spellings_mean_the_same_here(name):
    for make in spellings(name):
        (ours, options), (theirs, _) = make(), make()
        result = getattr(fe, name)(*ours, **options)
        expected = getattr(public, name)(*theirs, **options)
        assert result is ours[0] if name.endswith("_") else type(result) is tuple
        assert_close(result, expected)


@each("name", public.__all__)
def test_accelerate_reaches_it(name):
    make = next(spellings(name))
    with fe.accelerate(), fe.explain() as report:
        result = getattr(public, name)(*make()[0])
    assert [call.name for call in report] == [name]
    assert_close(result, getattr(public, name)(*make()[0]))
