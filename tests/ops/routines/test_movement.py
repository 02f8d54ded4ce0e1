"""Copies of any view, flatten, unflatten, flip, pad and take, against single-tensor PyTorch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from arena import Arena, shapes
from hypothesis import given
from hypothesis import strategies as st
from support import (
    COMMON_TYPES,
    RARE_TYPES,
    SHAPES,
    assert_same,
    each,
    layouts,
    natively,
    refused,
    sample,
    samples,
    threads,
)

import torch_foreach as fe

SIZED_TYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64]


def assert_alike(actual, expected):
    assert_same(actual, expected)
    for a, e in zip(actual, expected, strict=True):
        assert (
            all(n < 2 or s == t for n, s, t in zip(a.shape, a.stride(), e.stride(), strict=True))
            or not a.numel()
        )


@each("dtype", SIZED_TYPES)
@each("target", [None, torch.float32])
def test_transposes_of_every_awkward_size(dtype, target):
    sides = [1, 2, 3, 4, 7, 16, 17, 63, 64, 65, 67, 79, 81, 300]
    sources = [sample(shape, dtype).t() for shape in itertools.product(sides, sides)]
    expected = [x.to(target or dtype) for x in sources]
    with natively():
        assert_same(
            fe.copy_([torch.empty(x.shape, dtype=target or dtype) for x in sources], sources),
            expected,
        )
        into = [torch.empty(x.shape[::-1], dtype=target or dtype).t() for x in sources]
        assert_same(fe.copy_(into, [x.contiguous() for x in sources]), expected)


@each("dtype", SIZED_TYPES)
def test_every_permutation(dtype):
    x = sample((5, 18, 3, 70), dtype)
    views = [x.permute(order) for order in itertools.permutations(range(4))]
    with natively():
        assert_alike(
            fe.clone(views, memory_format=torch.contiguous_format), [v.contiguous() for v in views]
        )
        assert_same(fe.add([v.contiguous() for v in views], views), [v + v for v in views])


def test_a_copy_into_a_slice_leaves_the_rest():
    whole, source = sample((40, 90)), sample((30, 1))
    expected = whole.clone()
    expected[5:35, 1:80:3] = source
    fe.copy_([whole[5:35, 1:80:3]], [source])
    assert_same([whole], [expected])


@each("dtype", COMMON_TYPES + RARE_TYPES)
def test_flatten_and_back(dtype):
    xs = [*samples(SHAPES, dtype), *layouts((2, 3, 4, 5), torch.float32).values()]
    with natively():
        flat = fe.flatten(xs, torch.float64)
        back = fe.unflatten(flat, xs)
    assert_same([flat], [torch.cat([x.double().reshape(-1) for x in xs])])
    assert_alike(back, [x.clone() for x in xs])


def test_flatten_promotes_as_cat_does():
    xs = [sample((3,), torch.int32), sample((2, 2), torch.bfloat16), sample((), torch.float16)]
    assert_same([fe.flatten(xs)], [torch.cat([x.reshape(-1) for x in xs])])
    assert fe.flatten([]).shape == (0,) and fe.unflatten(torch.ones(0), []) == ()


def test_a_bucket_is_filled_and_emptied_in_place():
    params = dict(torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last).named_parameters())
    bucket = torch.empty(112, dtype=torch.bfloat16)
    with torch.no_grad(), natively() as report:
        assert fe.flatten(params, out=bucket) is bucket
        expected = [(2 * p.bfloat16()).float() for p in params.values()]
        fe.unflatten(2 * bucket, list(params.values()), out=list(params.values()))
    assert_same([p.detach() for p in params.values()], expected)
    assert report.calls[-1].name == "unflatten" and bucket._version == 1
    assert list(fe.unflatten(bucket, params)) == ["weight", "bias"]


def test_unflatten_refuses_the_wrong_size():
    like = samples([(2, 3), (4,)])
    for flat in (torch.ones(9), torch.ones(11), torch.ones(2, 5)):
        with refused(
            RuntimeError, "foreach.unflatten: flat has shape .* like has 10 elements", like
        ):
            fe.unflatten(flat, like, out=like)


@given(st.data())
def test_random_flips_pads_and_takes(data):
    arena, dtype = Arena(data.draw), data.draw(st.sampled_from(COMMON_TYPES))
    shape = data.draw(shapes)
    _, [xs] = arena.copy([[arena.new(shape, dtype) for _ in range(2)]])
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), unique=True)) if shape else []
    amounts = [
        data.draw(st.integers(-2, 5)) for _ in range(2 * data.draw(st.integers(0, len(shape))))
    ]
    with threads(data.draw(st.integers(1, 3))):
        assert_alike(fe.flip(xs, dims), [x.flip(dims) for x in xs])
        try:
            expected = [F.pad(x, amounts, value=1) for x in xs]
        except RuntimeError:
            with pytest.raises(RuntimeError, match=r"foreach.pad: self\[0\]"):
                fe.pad(xs, amounts, value=1)
        else:
            assert_alike(fe.pad(xs, amounts, value=1), expected)
        if count := xs[0].numel():
            indices = [torch.randint(-count, count, (70, 41)).t(), torch.tensor(0)]
            assert_alike(fe.take(xs, indices), list(map(torch.take, xs, indices)))


@each("layout", list(layouts((1, 1, 1, 1))))
def test_memory_formats(layout):
    xs = [layouts((2, 30, 9, 40))[layout]]
    with natively():
        assert_alike(fe.flip(xs, (1, -1)), [xs[0].flip(1, -1)])
        for amounts in [(1, 2, 3, 4, 5, 6, 1, 0), (-1, 2), (-1, -2, 0, -3), ()]:
            assert_alike(fe.pad(xs, amounts, value=-0.5), [F.pad(xs[0], amounts, value=-0.5)])


def test_pad_takes_a_value_for_each_entry():
    xs, values = samples([(3,), (2, 2)]), torch.tensor([5.0, 7.0], requires_grad=True)
    padded = fe.pad(xs, (1, 2), value=values)
    assert_same(
        [y.detach() for y in padded],
        [F.pad(x, (1, 2), value=v) for x, v in zip(xs, (5, 7), strict=True)],
    )
    sum(y.sum() for y in padded).backward()
    assert values.grad.tolist() == [3, 6]


@each("bad", [6, -7, 2**63 - 1, -(2**63)])
def test_every_index_is_checked_before_anything_is_written(bad):
    xs, outs = samples([(4,), (2, 3)]), samples([(2,), (5000,)])
    indices = [torch.tensor([0, 1]), torch.zeros(5000, dtype=torch.int64)]
    indices[1][-1] = bad
    with refused(IndexError, r"foreach.take: self\[1\]", outs):
        fe.take(xs, indices, out=outs)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda xs: fe.flip(xs, 1), IndexError, r"flip: self\[1\]"),
        (lambda xs: fe.flip(xs, (0, -2)), RuntimeError, r"flip: self\[0\].*multiple times"),
        (lambda xs: fe.flip(xs, 0.5), TypeError, "flip: dims"),
        (lambda xs: fe.flip([*xs, "x"], 0), TypeError, r"flip: self\[2\]"),
        (lambda xs: fe.flip(xs[0], 0), TypeError, "not one tensor"),
        (lambda xs: fe.pad(xs, (1,)), RuntimeError, r"pad: self\[0\]"),
        (lambda xs: fe.pad(xs, (1, 1, 1, 1)), RuntimeError, r"pad: self\[1\]"),
        (lambda xs: fe.pad([xs[0].byte()], (1, 1), value=300), RuntimeError, "overflow"),
        (lambda xs: fe.pad(xs, (1, 1), "reflect"), NotImplementedError, "constant"),
        (lambda xs: fe.take(xs, [torch.tensor([0])]), RuntimeError, "index has 1 entries"),
        (lambda xs: fe.take(xs, xs), RuntimeError, r"take: self\[0\]"),
        (lambda xs: fe.take([xs[1][:0]], [torch.tensor([0])]), IndexError, "take"),
        (lambda xs: fe.flip({"a": xs[0], "b": xs[1]}, 1), IndexError, r"self\['b'\]"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(samples([(2, 3), (4,)]))


def test_sizes_that_do_not_add_up():
    huge = [torch.ones(1).expand(2**62)] * 4 + [torch.ones(2)]
    with pytest.raises(RuntimeError, match="too many elements"):
        fe.flatten(huge)
    with pytest.raises(RuntimeError, match="too many elements"):
        fe.unflatten(torch.ones(2), huge)
    for nothing in ([], iter([]), {}):
        with pytest.raises(RuntimeError, match="like is empty"):
            fe.unflatten(torch.ones(3), nothing)
    assert fe.take(huge[:1], [torch.tensor([5])])[0].tolist() == [1]


def test_a_complex_result_keeps_the_gradient_of_a_real_input():
    x = torch.ones(2, requires_grad=True)
    (y,) = fe.unflatten(x, [torch.ones(2, dtype=torch.complex64)])
    (3 * y.real + fe.flatten([x], torch.complex64).real).sum().backward()
    assert x.grad.tolist() == [4, 4]


def test_flatten_does_not_truncate_into_an_integer_out():
    out = torch.zeros(2, dtype=torch.int64)
    with refused(RuntimeError, "cannot be cast", [out]):
        fe.flatten([torch.full((2,), 1.5)], out=out)
