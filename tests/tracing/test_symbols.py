"""A body runs once, on symbols. It still gives the plain function's result, or is refused."""

import datetime
import functools
import itertools
import numbers
import os
import random
import time
from random import choice

import numpy as np
import pytest
import torch
from support import assert_same, each, natively, refused

import torch_foreach as fe

X = torch.tensor([-1.0, 2.0])
CALLS = 0


def doubled_if(test):
    return lambda x, *, lr: x * 2 if test(x, lr) else x + lr


@each(
    "function",
    [
        lambda x, *, lr: x * 2 if isinstance(x, torch.Tensor) else x,
        lambda x, *, lr: x * 2 if isinstance(x.sum() * lr, (float, torch.Tensor)) else x,
        lambda x, *, lr: x * 2 if isinstance(x, int | float) else torch.sin(x * 0),
        lambda x, *, lr: x * 2 if isinstance(lr, (list, tuple)) else x,
        lambda x, *, lr: x * 2 if isinstance(lr, (numbers.Real, torch.Tensor)) else x,
        lambda x, *, lr: x * 2 if torch.is_tensor(x) else x,
        lambda x, *, lr: x * 2 if hasattr(x, "grad") else x,
        doubled_if(lambda x, lr: torch.is_tensor(x)),
        lambda x, *, lr: (x * 2).to(x.dtype) if lr is not X.dtype else x,
    ],
)
def test_a_type_test_with_one_answer_gets_it(function):
    with natively():
        assert_same(fe.fuse(function)([X], lr=0.5), [function(X, lr=0.5)])


class Gate(torch.nn.Module):
    def forward(self, x):
        return torch.sin(x) if isinstance(x, torch.Tensor) else x


@functools.singledispatch
def is_tensor(x):
    return False


is_tensor.register(torch.Tensor, lambda x: True)


def matched(x, *, lr):
    match x:
        case torch.Tensor():
            return x * 2
    return x


@each(
    "function",
    [
        lambda x, *, lr: x * 2 if isinstance(lr, float) else x,
        lambda x, *, lr: x * 2 if isinstance(lr, torch.Tensor) else x,
        lambda x, *, lr: x * 2 if isinstance(lr, numbers.Number) else x,
        lambda x, *, lr: x * 2 if isinstance(x, torch.nn.Parameter) else x,
        lambda x, *, lr: x * 2 if torch.is_tensor(lr) else x,
        lambda x, *, lr: x * 2 if type(x) is torch.Tensor else x,
        lambda x, *, lr: x * 2 if x.__class__ is torch.Tensor else x,
        lambda x, *, lr: x * 2 if hasattr(lr, "sqrt") else x,
        lambda x, *, lr: x * 2 if x.dtype is torch.float32 else x,
        lambda x, *, lr: x * 2 if "32" in str(x.dtype) else x,
        lambda x, *, lr: x * 2 if x.shape == (2,) else x,
        lambda x, *, lr: x * 2 if lr in {0.5, 1.0} else x,
        lambda x, *, lr, gate=Gate(): gate(x),  # noqa: B008
        doubled_if(lambda x, lr: isinstance(x, torch.Tensor)),
        doubled_if(lambda x, lr: isinstance(lr, numbers.Real)),
        doubled_if(lambda x, lr: type(x) is torch.Tensor),
        doubled_if(lambda x, lr: is_tensor(x)),
        matched,
    ],
)
def test_any_other_is_refused(function):
    with pytest.raises(fe.FuseError, match=r"a test o|a shape as a whole|a lookup"):
        fe.fuse(function)([X], lr=0.5)


class Coin:
    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self):
        return self.generator.random() < 1e-9


def imports_random():
    import random

    return random.randrange(10**9) == 0


def counted():
    global CALLS
    CALLS += 1
    return CALLS


@each(
    "source",
    [
        random.random,
        lambda: random.random() < 1e-9,
        lambda: choice([1.0]),
        lambda: np.random.rand(),
        lambda generator=np.random.default_rng(0): generator.random() < 1e-9,  # noqa: B008
        lambda: torch.rand(()).item() < 1e-9,
        lambda: torch.empty(()).normal_().item(),
        Coin(),
        imports_random,
        time.perf_counter,
        lambda: time.time_ns() % 10**9,
        lambda: datetime.datetime.now().microsecond,
        itertools.count(5).__next__,
        counted,
    ],
)
def test_a_value_that_would_differ_between_entries_is_refused(source):
    xs = [X.clone(), X.clone()]
    with refused(fe.FuseError, "a random generator|changes each time", xs):
        fe.fuse(lambda x: x.add_(source()))(xs)


def test_a_global_that_the_body_itself_counts_up_is_refused():
    def counting(x):
        global CALLS
        CALLS += 1
        return x * CALLS

    with pytest.raises(fe.FuseError, match="changes each time"):
        fe.fuse(counting)([X, X])


@each(
    "function, compiles",
    [
        (lambda x: x * float(os.environ["FACTOR"]), False),
        (lambda x: x * float(os.environ["FACTOR"]), True),
        (lambda x: x * float(os.getenv("FACTOR")), False),
    ],
)
def test_the_environment_is_read_at_each_call(function, compiles, monkeypatch):
    torch.compiler.reset()
    fused = fe.fuse(function)
    call = torch.compile(lambda xs: fused(xs), backend="aot_eager") if compiles else fused
    for factor in (2.0, 3.0):
        monkeypatch.setenv("FACTOR", str(factor))
        assert_same(call([X]), [X * factor])


def test_pytorchs_settings_are_read_at_each_call():
    fused = fe.fuse(lambda x: x * torch.initial_seed())
    for seed in (2, 3):
        torch.manual_seed(seed)
        assert_same(fused([X]), [X * seed])


def test_a_body_that_uses_only_pure_libraries_runs_once(capsys):
    @fe.fuse
    def plain(x):
        print("traced")
        scale = np.sqrt(np.pi) * torch.finfo(torch.float32).eps
        return torch.nn.functional.gelu(x) * torch.special.expit(x) / fe.list_sum(x) * scale

    for _ in range(3):
        plain([X])
    assert capsys.readouterr().out == "traced\n"


def test_a_stage_may_draw_and_causes_no_new_trace(capsys):
    @fe.optim.stage
    def shaken(xs):
        return [x + torch.rand(x.shape) for x in xs]

    @fe.fuse
    def rule(x):
        print("traced")
        return shaken(x) * 2

    found = [*rule([X]), *rule([X])]
    torch.manual_seed(0)
    assert_same(found, [(X + torch.rand(2)) * 2 for _ in found])
    assert capsys.readouterr().out == "traced\n"


def catches_the_refusal(x):
    try:
        return x / x.max().item()
    except RuntimeError:
        return x


def checked(x):
    if not isinstance(x, torch.Tensor):
        raise TypeError("not a tensor")
    return x


@pytest.mark.parametrize(
    "body", [catches_the_refusal, lambda x: checked(x) + 1, lambda x: x + torch.finfo(x.dtype).eps]
)
def test_a_refusal_is_not_hidden_by_what_the_body_does_next(body):
    with pytest.raises(fe.FuseError, match="cannot fuse"):
        fe.fuse(body)([torch.ones(2)])
