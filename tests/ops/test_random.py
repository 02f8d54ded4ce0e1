"""uniform_, normal_ and dropout: distributions, independence, and where their bits come from."""

import math

import pytest
import torch
from support import (
    FLOAT_TYPES,
    assert_close,
    assert_same,
    each,
    layouts,
    natively,
    refused,
    samples,
    threads,
)

import torch_foreach as fe

N = 200_000
DRAWS = {
    "uniform_": fe.uniform_,
    "normal_": fe.normal_,
    "dropout": fe.dropout,
    "dropout_": fe.dropout_,
}


def ones(count=1, size=N, dtype=torch.float32):
    return [torch.ones(size, dtype=dtype) for _ in range(count)]


def assert_uniform(u):
    """Kolmogorov and Smirnov's test, at a level of one in a thousand."""
    expected = (torch.arange(len(u)) + 0.5) / len(u)
    assert (u.sort().values - expected).abs().max() < 1.95 / math.sqrt(len(u))


@each("dtype", [torch.float32, torch.float64])
def test_distributions(dtype):
    with natively():
        (u,), (z,) = fe.uniform_(ones(dtype=dtype), -1, 3), fe.normal_(ones(dtype=dtype), 2, 5)
    assert_uniform((u.double() + 1) / 4)
    assert_uniform(torch.special.ndtr((z.double() - 2) / 5))


def test_the_normal_has_its_tails():
    (z,) = fe.normal_(ones(size=4_000_000))
    for bound in (3, 4):
        expected = len(z) * math.erfc(bound / math.sqrt(2))
        assert abs((z.abs() > bound).sum() - expected) < 4 * math.sqrt(expected)


@each("dtype", FLOAT_TYPES)
def test_uniform_never_reaches_its_upper_bound(dtype):
    (u,) = fe.uniform_(ones(dtype=dtype), 100, 101)
    assert u.min() >= 100 and u.max() < 101


def test_float64_has_all_its_bits_beside_float32():
    _, u = fe.uniform_([*ones(), *ones(dtype=torch.float64)])
    assert abs(((u * 2**53).long() & 1).double().mean() - 0.5) < 0.01


@each("name", DRAWS)
def test_entries_calls_and_neighbours_are_independent(name):
    draws = [*DRAWS[name](ones(6)), *DRAWS[name](ones(6))]
    draws += [draws[0].roll(lag) for lag in (1, 2, 16, 32, 256, 2048)]
    correlations = torch.stack(draws).double().corrcoef() - torch.eye(len(draws))
    assert correlations.abs().max() < 4.5 / math.sqrt(N)


def test_short_entries_are_independent_too():
    assert_uniform(torch.cat(fe.uniform_(ones(5000, 1))).double())


@each("name", DRAWS)
def test_bits_follow_the_seed_and_not_the_threads(name):
    def draw(count, **options):
        with threads(count):
            return DRAWS[name]([*ones(2), *ones(3, 77)], **options)

    torch.manual_seed(1)
    first, second = draw(1), draw(1)
    assert not torch.equal(first[0], second[0])
    torch.manual_seed(1)
    assert_same(draw(2), first)
    assert_same(draw(5), second)
    state = torch.get_rng_state()
    assert_same(draw(3, generator=torch.Generator().manual_seed(1)), first)
    assert torch.equal(state, torch.get_rng_state())


@each("name", DRAWS)
def test_bits_do_not_depend_on_the_layout(name):
    results = []
    for x in layouts((3, 5, 7, 11)).values():
        results += DRAWS[name]([x.fill_(1)], generator=torch.Generator().manual_seed(2))
    assert_same(results, [results[0]] * len(results))


def test_scalars_for_each_entry_and_complex_numbers():
    real, imaginary = fe.normal_(
        [*ones(), *ones(dtype=torch.complex64)], [1.0, 0.0], torch.tensor([0.5, 2.0])
    )
    assert_close(
        [real.mean(), real.std(), imaginary.std()], torch.tensor([1.0, 0.5, 2.0]), rtol=0.01, atol=0
    )


@each("dtype", FLOAT_TYPES)
@each("p", [0, 0.25, 1])
def test_dropout(dtype, p):
    x = torch.rand(N).add(1).to(dtype)
    (y,) = fe.dropout([x], p)
    kept = y != 0
    assert abs(kept.double().mean() - (1 - p)) <= 4 * math.sqrt(p * (1 - p) / N)
    assert_close([y[kept]], [(x.double() / (1 - p)).to(dtype)[kept]])
    assert_same(fe.dropout([x], p, training=False), [x])


@each("how", ["eager", "in place", "aot_eager", "inductor"])
def test_dropout_backward_uses_the_same_mask(how):
    function = fe.dropout
    if how == "in place":
        function = lambda xs, p: fe.dropout_([x * 1 for x in xs], p)  # noqa: E731
    elif how != "eager":
        function = torch.compile(fe.dropout, fullgraph=True, backend=how)
    xs = [x.requires_grad_() for x in layouts((2, 3, 4, 5)).values()]
    ys = function(xs, 0.3)
    assert_close(
        torch.autograd.grad(ys, xs, [torch.ones(y.shape) for y in ys]), [(y != 0) / 0.7 for y in ys]
    )
    assert not torch.equal(function(xs, 0.3)[0], ys[0])


def test_compiled_fills_differ_from_call_to_call():
    fill = torch.compile(lambda xs: fe.normal_(fe.uniform_(xs), 0, 2), fullgraph=True)
    first, second = fill(ones())[0], fill(ones())[0]
    assert_uniform(torch.special.ndtr(first.double() / 2))
    assert not torch.equal(first, second)


def test_registered():
    xs = ones()
    torch.ops.foreach.uniform_(xs, 2, 3, generator=torch.Generator().manual_seed(0))
    assert_uniform(xs[0].double() - 2)
    assert set(torch.ops.foreach.dropout(ones())[0].tolist()) == {0, 2}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda xs: fe.uniform_(xs, 2, 1), RuntimeError, "from_ must be at most to"),
        (lambda xs: fe.uniform_(xs, 0, [1, math.inf]), RuntimeError, "finite"),
        (lambda xs: fe.uniform_(xs, -3e38, 3e38), RuntimeError, "finite"),
        (lambda xs: fe.uniform_([*xs, torch.ones(1).half()], 0, 1e6), RuntimeError, "finite"),
        (lambda xs: fe.uniform_(xs, [1 + 1e-9] * 2, 1), RuntimeError, "at most"),
        (lambda xs: fe.normal_(xs, 0, -1), RuntimeError, "std"),
        (
            lambda xs: fe.normal_([*xs, torch.ones(2).int()]),
            RuntimeError,
            r"self\[2\] is torch.int32",
        ),
        (
            lambda xs: fe.normal_([*xs, torch.ones(1).double().expand(3)]),
            RuntimeError,
            r"self\[2\] overlaps",
        ),
        (lambda xs: fe.dropout_(xs, 1.5), ValueError, "p must be between"),
        (lambda xs: fe.uniform_([*xs, torch.ones(2, requires_grad=True)]), RuntimeError, "leaf"),
        (
            lambda xs: fe.uniform_([*xs, torch.ones(2).double().requires_grad_()]),
            RuntimeError,
            "leaf",
        ),
    ],
)
def test_bad_input_changes_nothing(call, error, words):
    xs = samples([(3,), (4,)])
    with refused(error, words, xs):
        call(xs)
