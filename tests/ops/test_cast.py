"""Conversions: `cast`, `copy_`, `clone`, `fill_` and `zero_`."""

import itertools
import math

import pytest
import torch
from support import (
    COMMON_TYPES,
    RARE_TYPES,
    assert_same,
    each,
    layouts,
    natively,
    sample,
    samples,
    threads,
)

import torch_foreach as fe

NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
FLOAT4 = torch.float4_e2m1fn_x2
FLOAT4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def every_value(dtype):
    codes = torch.arange(2 ** (8 * dtype.itemsize))
    return codes.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)


def grid(dtype):
    """The finite values of a format that are not negative, in order."""
    values = every_value(dtype).double()
    return values[values.isfinite() & ~values.signbit()].sort().values


def test_copy_converts_each_pair_by_its_own_dtypes():
    pairs = list(itertools.product(COMMON_TYPES + RARE_TYPES, repeat=2))
    sources = [(torch.rand(70) * 100).to(source) for _, source in pairs]
    targets = [torch.empty(70, dtype=target) for target, _ in pairs]
    with natively():
        fe.copy_(targets, sources)
    for target, source in zip(targets, sources, strict=True):
        assert_same([target.double()], [source.to(target.dtype).double()])


@each("dtype", NARROW)
def test_every_narrow_value_widens_exactly(dtype):
    assert_same(fe.cast([every_value(dtype)], torch.float32), [every_value(dtype).float()])


@each("dtype", NARROW)
def test_nearest_at_and_around_every_tie(dtype):
    ties = ((grid(dtype)[1:] + grid(dtype)[:-1]) / 2).float()
    x = torch.cat(
        [ties, ties.nextafter(ties * 2), -ties.nextafter(ties * 0), torch.tensor([math.nan])]
    )
    with natively():
        assert_same(fe.cast([x], dtype), [x.to(dtype)])


@each("dtype", NARROW)
def test_towards_zero(dtype):
    values = grid(dtype)
    x = torch.cat([(values[1:] * 0.99999).float(), values.float(), torch.tensor([3.4e38])])
    below = values[torch.searchsorted(values, x.double(), right=True) - 1]
    assert_same(fe.cast([x, -x], dtype, "zero"), [below.to(dtype), (-below).to(dtype)])


@each("dtype", [*NARROW, torch.int8, torch.int64, "tf32"])
def test_stochastic_rounding_is_unbiased_seeded_and_the_same_on_any_threads(dtype):
    xs = [torch.full((200_000,), 1.0003 + 0.3), torch.full((200_000,), -(1.0003 + 0.3))]
    results = []
    for count in (1, 3):
        with threads(count), natively():
            results.append(
                fe.cast(xs, dtype, "stochastic", generator=torch.Generator().manual_seed(1))
            )
    assert_same(*results)
    assert not torch.equal(results[0][0].double(), -results[0][1].double())
    for x, y in zip(xs, results[0], strict=True):
        low, high = y.double().unique().tolist()
        assert low < x[0] < high
        assert abs(y.double().mean() - x[0]) < 5 * (high - low) / 2 / math.sqrt(len(x))


def test_saturation():
    x = torch.tensor([1e30, -1e30, math.inf, -math.inf, math.nan, -127.6, 2.5])
    for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32, torch.int64):
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        assert fe.cast([x], dtype, saturate=True)[0].tolist() == [
            high,
            low,
            high,
            low,
            0,
            max(low, -128),
            2,
        ]
    assert fe.cast([x, x[-2:].long() * 9], torch.int8, "zero", "symmetric")[1].tolist() == [
        -127,
        18,
    ]
    for dtype in NARROW[1:]:
        top = torch.finfo(dtype).max
        assert fe.cast([x[:4]], dtype, saturate=True)[0].tolist() == [top, -top, top, -top]
    assert fe.cast([x[:2]], torch.float16)[0].tolist() == [math.inf, -math.inf]


def test_tf32_keeps_ten_fraction_bits():
    x = torch.rand(1000) + 1  # where float16, which has ten too, is exact
    assert_same(fe.cast([x * 2.0**60], "tf32"), [x.half().float() * 2.0**60])
    assert_same(
        fe.cast([x], "tf32", "zero"), [(x.view(torch.int32) & -(2**13)).view(torch.float32)]
    )


def test_float4_packs_and_unpacks_every_byte():
    packed = torch.arange(256).to(torch.uint8).view(8, 32)
    values = torch.stack(
        [FLOAT4_VALUES[packed.long() & 15], FLOAT4_VALUES[packed.long() >> 4]], -1
    ).flatten(1)
    with natively():
        assert_same(fe.cast([packed.view(FLOAT4)], torch.float32), [values])
        assert torch.equal(fe.cast([values], FLOAT4)[0].view(torch.uint8), packed)
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100])
    assert fe.cast(fe.cast([ties], FLOAT4), torch.float32)[0].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    with pytest.raises(RuntimeError, match=r"self\[1\] has shape \(3,\)"):
        fe.cast([ties, ties[:3]], FLOAT4)


def test_cast_takes_mappings_out_and_gradients():
    x = sample((5,)).requires_grad_()
    (gradient,) = torch.autograd.grad(fe.cast({"x": x}, torch.bfloat16)["x"].sum(), x)
    assert gradient.tolist() == [1] * 5
    out = [torch.empty(5, dtype=torch.float16)]
    assert fe.cast([x.detach()], torch.float16, out=out) is out
    assert_same(out, torch.ops.foreach.cast([x.detach()], torch.float16))
    assert_same(out, [x.detach().half()])


@each("dtype", COMMON_TYPES)
def test_fill_and_zero(dtype):
    xs = [*samples(dtype=dtype), *layouts((2, 3, 4, 5), dtype).values()]
    with natively():
        assert_same(fe.fill_(xs, 3), [torch.full_like(x, 3) for x in xs])
        assert_same(fe.zero_(xs), [torch.zeros_like(x) for x in xs])
    expanded = sample((1,), dtype).expand(4)  # which only a fill may write to
    assert_same(fe.fill_([expanded], 1), [torch.ones(4, dtype=dtype)])


@each("memory_format", [torch.preserve_format, torch.contiguous_format, torch.channels_last])
def test_clone(memory_format):
    xs = list(layouts((2, 3, 4, 5)).values())
    with natively():
        copies = fe.clone(xs, memory_format=memory_format)
    assert_same(copies, xs)
    assert [y.stride() for y in copies] == [
        x.clone(memory_format=memory_format).stride() for x in xs
    ]
