"""What only long lists and large tensors reach: runs of like entries, batches, and streams."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same, clones, each, natively, sample, samples, threads

import torch_foreach as fe

COUNT, SHAPE = 90, (4, 8)
PLACES = [0, 1, 12, 13, 44, 45, COUNT - 1]  # around the ends of the planner's blocks
ODD = {
    "transposed": lambda: sample((8, 4)).t(),
    "offset": lambda: sample((5, 8))[1:],
    "float64": lambda: sample(SHAPE, torch.float64),
    "bfloat16": lambda: sample(SHAPE, torch.bfloat16),
    "negated lazily": lambda: sample(SHAPE)._neg_view(),
    "copy on write": lambda: sample(SHAPE)._lazy_clone(),
    "borrowed": lambda: torch.from_numpy(sample(SHAPE).numpy().copy()),
    "broadcast": lambda: sample((1, 8)),
    "0-d": lambda: sample((), torch.float64),
}


@each("place", PLACES)
@each("odd", list(ODD))
def test_one_odd_entry_among_like_ones(odd, place):
    xs, ys = samples([SHAPE] * COUNT), samples([SHAPE] * COUNT)
    ys[place] = ODD[odd]()
    products = [x * y for x, y in zip(xs, ys, strict=True)]
    assert_same(fe.mul(xs, ys), products)
    assert_same(fe.max(ys), [y.max() for y in ys])
    expected = [x.clone().mul_(y) for x, y in zip(xs, ys, strict=True)]
    assert_same(fe.mul_(xs, ys), expected)
    factors = [2.0 ** (entry // 7) for entry in range(COUNT)]
    expected = [y * factor for y, factor in zip(ys, factors, strict=True)]
    assert_same(fe.mul_(ys, factors), expected)


def freed():
    tensor = sample(SHAPE)
    tensor.untyped_storage().resize_(16)
    return tensor


BAD = {
    "shape": lambda: sample((8, 4)),
    "freed": freed,
    "inference": torch.inference_mode()(lambda: sample(SHAPE)),
    "expanded": lambda: sample((1, 8)).expand(SHAPE),
}


@each("place", PLACES)
@each("bad", list(BAD))
def test_one_bad_entry_among_like_ones(bad, place):
    xs, ys = samples([SHAPE] * COUNT), samples([SHAPE] * COUNT)
    good = xs[:place] + xs[place + 1 :]
    xs[place], before = BAD[bad](), clones(good)
    with pytest.raises(RuntimeError, match=rf"self\[{place}\]"):
        fe.add_(xs, ys)
    assert_same(good, before)


@pytest.mark.parametrize(("first", "second"), [(3, 60), (60, 3), (20, 21)])
def test_an_entry_reads_what_another_writes(first, second):
    xs, ys = samples([SHAPE] * COUNT), samples([SHAPE] * COUNT)
    ys[first] = xs[second]
    expected = clones(xs)
    for entry, x in enumerate(expected):
        x += expected[second] if entry == first else ys[entry]
    assert_same(fe.add_(xs, ys), expected)


def test_a_storage_that_moves_after_an_earlier_entry_named_it():
    original = torch.ones(8)
    lazy = original._lazy_clone()
    xs = [torch.zeros(8), lazy, original]
    fe.add_(xs, [lazy, torch.ones(8), torch.ones(8)])
    assert [x[0].item() for x in xs] == [1, 2, 2]


@each("offset", [0, 1])
@each("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.uint8])
def test_results_larger_than_the_cache(dtype, offset):
    count = (34 << 20) // dtype.itemsize + 37
    x, y = (torch.randint(100, (count,), dtype=torch.uint8).to(dtype) for _ in range(2))
    guarded = torch.ones(count + offset + 1, dtype=dtype)
    out = guarded[offset:-1]
    with threads(1), natively():
        assert torch.equal(fe.add([x], [y], out=[out])[0], x + y)
        assert torch.equal(fe.copy_([out], [y])[0], y)
        assert torch.equal(fe.maximum([out], [x], out=[out])[0], torch.maximum(x, y))
        assert fe.fill_([out], 3)[0].eq(3).all()
    assert guarded[:offset].eq(1).all()
    assert guarded[-1] == 1


# Several batches of small entries, with one between them that is larger than a batch.
BATCHED = [(300_000,)] * 9 + [(0,), (2_200_000,), ()] + [(300_001,)] * 9


@each("thread_count", [1, 2])
def test_two_passes_over_more_than_the_cache(thread_count):
    @fe.fuse
    def shifted(x, *, by):
        top = (x * x).sum().sqrt()
        x += by / (top + 1)
        return top

    xs = samples(BATCHED[:-1]) + samples(BATCHED[-1:], torch.float64)
    amounts = [1000.0 * (entry // 5) for entry in range(len(xs))]
    norms = [x.double().norm().to(x.dtype) for x in xs]
    expected = [x + by / (norm + 1) for x, by, norm in zip(xs, amounts, norms, strict=True)]
    with threads(thread_count), natively():
        assert_close(shifted(xs, by=amounts), norms)
    assert_close(xs, expected)


def test_a_zero_divisor_beyond_the_cache_is_found_before_any_write():
    xs, ys = ([torch.full(shape, value) for shape in BATCHED] for value in (7, 2))
    ys[-1][-1] = 0
    with threads(1), pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fe.remainder_(xs, ys)
    assert all(x.eq(7).all() for x in xs)


def test_thin_padding_of_more_than_the_cache():
    xs = samples([(400_000, 1), (5, 2), (300_000, 3), (64, 64), (600_000, 1), (7, 1)])
    expected = [F.pad(x, (1, 2), value=3) for x in xs]
    assert_same(fe.pad(xs, (1, 2), value=3), expected)
    outs = [torch.zeros_like(y) for y in expected]
    with pytest.raises(RuntimeError, match=r"self\[5\]"):
        fe.pad([*xs[:-1], sample(())], (1, 2), value=3, out=outs)
    assert not any(out.any() for out in outs)
    assert_same(fe.pad(xs, (1, 2), value=3, out=outs), expected)
