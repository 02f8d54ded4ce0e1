"""softmax, rms_norm and mm, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    FLOAT_TYPES,
    assert_close,
    assert_same,
    each,
    layouts,
    natively,
    output_of,
    sample,
    samples,
    threads,
)

import torch_foreach as fe

SHAPES = [
    (1, 1),
    (3, 0),
    (0, 3),
    (700, 8),
    (8, 577),
    (5, 63),
    (5, 64),
    (70, 3, 3),
    (4, 70, 5),
    (2, 90, 40),
    (2, 9000),
]


def ulps(actual, exact):
    """The largest error of any entry, in units of its dtype's epsilon, relative to each value."""
    errors = [0.0]
    for a, e in zip(actual, exact, strict=True):
        info = torch.finfo(a.dtype)
        errors += (
            ((a.double() - e).abs() / e.abs().clamp(min=info.tiny) / info.eps).flatten().tolist()
        )
    return max(errors)


@each("dtype", FLOAT_TYPES)
@each("dim", [0, 1, -1])
def test_softmax(dtype, dim):
    # Eighths keep x - max exact, whose rounding would otherwise be most of any softmax's error.
    xs = [
        (x * 8).round() / 8
        for x in [*samples(SHAPES, dtype), *layouts((2, 3, 4, 5), dtype).values()]
    ]
    with natively():
        ys = fe.softmax(xs, dim)
    assert [(y.dtype, y.shape) for y in ys] == [(x.dtype, x.shape) for x in xs]
    assert all(y.is_contiguous() for y in ys)
    bound = {4: 2.5, 8: 16, 2: 0.501}[dtype.itemsize]
    powers = [x.double().exp() for x in xs]  # `sum` is more accurate than softmax's own
    assert ulps(ys, [power / power.sum(dim, keepdim=True) for power in powers]) <= bound


@each("length", [3, 100])
def test_softmax_is_stable_and_keeps_what_is_not_finite(length):
    x = torch.zeros(6, length)
    x[0] = 3e38
    x[1, 0], x[2, 1], x[3, 2], x[4], x[5, 0] = -math.inf, math.inf, math.nan, -math.inf, 1000
    assert_close(
        fe.softmax([x, torch.tensor(2.0)]), [x.softmax(-1), torch.tensor(1.0)], rtol=2e-7, atol=0
    )


def test_softmax_casts_first():
    xs = samples([(3, 4)], torch.int32)
    assert_close(fe.softmax(xs, 0, torch.float64), [xs[0].softmax(0, torch.float64)])


@each("dtype", FLOAT_TYPES)
@each("rank", [1, 2])
@each("weighted", [False, True])
def test_rms_norm(dtype, rank, weighted):
    xs = [*samples(SHAPES, dtype), *layouts((2, 3, 4, 5), dtype).values()]
    weights = [
        sample(x.shape[-rank:], dtype) if weighted else torch.ones(x.shape[-rank:]) for x in xs
    ]
    with natively():
        ys = fe.rms_norm(xs, weight=weights if weighted or rank > 1 else None, eps=1e-3)
    exact = [
        F.rms_norm(x.double(), w.shape, w.double(), 1e-3) for x, w in zip(xs, weights, strict=True)
    ]
    assert ulps(ys, exact) <= {4: 1.5, 8: 16, 2: 0.501}[dtype.itemsize]
    assert [y.stride() for y in ys[-6:]] == [y.stride() for y in exact[-6:]]


@each("dtype", FLOAT_TYPES)
def test_rms_norm_has_pytorchs_default_epsilon(dtype):
    x = torch.full((2, 5), 1e-8 if dtype == torch.float64 else 1e-4, dtype=dtype)
    assert_close(fe.rms_norm([x], (5,)), [F.rms_norm(x, (5,))])


def test_rms_norm_does_not_overflow_on_the_way():
    assert_close(fe.rms_norm([torch.full((2, 100), 3e30)]), [torch.ones(2, 100)])


@each("dtype", [*FLOAT_TYPES, torch.int64])
def test_mm(dtype):
    sizes = [(8, 57, 9), (0, 3, 2), (3, 0, 2), (1, 1, 1), (260, 256, 257)] + [(40, 8, 50)] * 30
    lefts = [sample((k, n), dtype).t() for n, k, _ in sizes]
    rights = [sample((k, m), dtype) for _, k, m in sizes]
    with fe.explain() as report:
        assert_close(fe.mm(lefts, rights), list(map(torch.mm, lefts, rights)))
    assert ("pytorch" in report.calls[0].paths) == (dtype == torch.int64)


def test_mm_follows_autocast():
    lefts, rights = samples([(3, 4)]), samples([(4, 5)])
    with torch.autocast("cpu"):
        assert_same(fe.mm(lefts, rights), [lefts[0] @ rights[0]])


@each("function", [fe.softmax, fe.rms_norm])
def test_one_tensors_rows_are_shared_and_the_bits_stay(function):
    xs = samples([(300, 1000)])
    with threads(1):
        alone = function(xs)
    with threads(3), natively() as report:
        assert_same(function(xs), alone)
    assert report.calls[0].threads == 3


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda xs: fe.softmax(xs, 1), IndexError, r"softmax: self\[1\]"),
        (lambda xs: fe.softmax([xs[0].int()]), NotImplementedError, r"softmax: self\[0\]"),
        (lambda xs: fe.rms_norm(xs, 3), RuntimeError, r"self\[1\] has shape \(4,\)"),
        (lambda xs: fe.rms_norm(xs, weight=[xs[1], xs[1]]), RuntimeError, r"rms_norm: self\[0\]"),
        (lambda xs: fe.rms_norm(xs, weight=xs[:1]), RuntimeError, "weight has 1 entries"),
        (lambda xs: fe.mm(xs[:1], xs[:1]), RuntimeError, r"mm: self\[0\].*2x3 and 2x3"),
        (lambda xs: fe.mm(xs[:1], [xs[0].t().double()]), RuntimeError, "same dtype"),
        (lambda xs: fe.mm(xs, []), RuntimeError, "mat2 has 0 entries"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(samples([(2, 3), (4,)]))


def test_many_tiny_products_do_not_wait_for_the_gil():
    code = """
        import faulthandler, torch, torch_foreach as fe
        faulthandler.dump_traceback_later(120, exit=True)
        torch.set_num_threads(2)
        lefts, rights = ([torch.ones(8, 8) for _ in range(50)] for _ in range(2))
        print(int(sum(fe.mm(lefts, rights)).sum()))
    """
    assert output_of(code) == str(50 * 8**3)


@each("size", [1e20, 1e-25])
def test_rms_norms_gradient_does_not_overflow_on_the_way(size):
    x = (torch.tensor([1.0, 2.0]) * size).requires_grad_()
    wide = x.detach().double().requires_grad_()
    fe.rms_norm([x], eps=0)[0][0].backward()
    F.rms_norm(wide, (2,), eps=0)[0].backward()
    assert_close([x.grad.double()], [wide.grad], rtol=1e-6, atol=0)
