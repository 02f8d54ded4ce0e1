"""Every elementwise row of the table against the loop: dtypes, forms, scalars and layouts."""

import itertools

import oracle
import pytest
import torch
from support import (
    COMMON_TYPES,
    ELEMENTWISE_CASES,
    FLOAT_TYPES,
    INTEGER_TYPES,
    RARE_TYPES,
    SHAPES,
    assert_close,
    assert_same,
    clones,
    each,
    layouts,
    natively,
    operands,
    sample,
    samples,
    usual_dtype,
)

import torch_foreach as fe

BINARY = [case for case in ELEMENTWISE_CASES if case.op.operands >= 2]
# For bools PyTorch has some of these only between tensors, or only with numbers. We have both.
WIDER_THAN_PYTORCH = {"pow", "clamp_min", "clamp_max", "minimum", "maximum"}


def expectation(case, arguments, options):
    try:
        return oracle.widened(case.name, *arguments, **case.options, **options)
    except (RuntimeError, TypeError):
        if case.name not in WIDER_THAN_PYTORCH:
            return None
    # A bool counts as 0 or 1.
    dtypes = [y.dtype for y in oracle.loop("mul", *arguments)]
    counts = [x.byte() if x.dtype == torch.bool else x for x in arguments[0]]
    results = oracle.widened(case.name, counts, *arguments[1:])
    return [y.to(dtype) for y, dtype in zip(results, dtypes, strict=True)]


def check(case, *arguments, **options):
    """The call gives what the loop gives, or is refused as the loop is."""
    expected = expectation(case, arguments, options)
    if expected is None:
        with pytest.raises(RuntimeError, match=f"foreach.{case.name}"):
            case(*arguments, **options)
        return None
    with natively():
        actual = case(*arguments, **options)
    assert isinstance(actual, tuple)
    assert_close(actual, expected)
    return actual


@each("dtype", COMMON_TYPES)
@each("case", ELEMENTWISE_CASES)
def test_matches_the_loop(case, dtype):
    check(case, *operands(case, dtype))


@each("case", ELEMENTWISE_CASES)
def test_in_place_and_out_give_the_same_bits(case):
    lists = operands(case, usual_dtype(case))
    expected = case(*lists)
    out = [torch.empty_like(y) for y in expected]
    with natively():
        assert case(*lists, out=out) is out
        target = lists[case.op.written]
        assert case(*lists, suffix="_") is target
    assert_same(out, expected)
    assert_same(target, [y.to(x.dtype) for x, y in zip(target, expected, strict=True)])


@each("case", BINARY)
def test_promotes_as_pytorch(case):
    for first, last in itertools.product(COMMON_TYPES, repeat=2):
        if case.name == "clamp" and torch.bool in (first, last):
            continue
        for shapes in ([(9,), (9,)], [(9,), ()], [(), (9,)], [(), ()]):
            lists = operands(case, first, shapes[:1])
            lists[-1] = samples(shapes[1:], last)
            # Values that every dtype holds, so that the oracle's own conversions lose nothing.
            lists = [
                [(x.round().abs() + 1 if x.is_floating_point() else x) for x in xs] for xs in lists
            ]
            lists[-1] = [x | True if x.dtype == torch.bool else x for x in lists[-1]]
            check(case, *lists)


@each("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.uint8])
@each("case", [case for case in BINARY if case.name != "clamp"])
def test_an_operand_may_be_a_scalar_in_any_form(case, dtype):
    *lists, _ = operands(case, dtype)
    for number in (3, 0.75):
        shared = check(case, *lists, number)
        if shared is not None:
            assert_same(case(*lists, [number] * len(SHAPES)), shared)
    numbers = [1 + entry % 3 for entry in range(len(SHAPES))]
    varied = check(case, *lists, numbers)
    if varied is not None:
        vector = torch.tensor(numbers)
        # As in PyTorch, a scalar exponent takes short cuts that a tensor of them does not.
        compare = assert_close if case.name == "pow" else assert_same
        compare(case(*lists, vector), case(*lists, list(vector)))
        assert_close(
            case(*lists, vector), oracle.widened(case.name, *lists, list(vector), **case.options)
        )


@each("case", [case for case in ELEMENTWISE_CASES if case.op.inputs > case.op.operands])
def test_a_parameter_may_come_in_any_form(case):
    lists, name = operands(case, torch.float32), case.op.fields[case.op.operands].name
    numbers = [0.5 + entry / 8 for entry in range(len(SHAPES))]
    expected = check(case, *lists, **{name: numbers})
    vector = torch.tensor(numbers, dtype=torch.float64)
    for form in (vector, list(vector), iter(numbers), [numbers[0], *vector[1:]]):
        assert_same(case(*lists, **{name: form}), expected)
    assert_same(case(*lists, **{name: vector[2]}), check(case, *lists, **{name: numbers[2]}))


@each("case", ELEMENTWISE_CASES)
def test_any_layout_gives_the_same_bits(case):
    dtype, shape = usual_dtype(case), (2, 3, 7, 19)
    lists = [list(layouts(shape, dtype).values()) for _ in range(case.op.operands)]
    lists = [xs[k:] + xs[:k] for k, xs in enumerate(lists)]
    if case.name == "where":
        lists[0] = list(layouts(shape, torch.bool).values())
    expected = case(*([x.contiguous() for x in xs] for xs in lists))
    with natively():
        assert_same(case(*lists), expected)
        target = case(*lists, suffix="_")
    assert_same(target, [y.to(x.dtype) for x, y in zip(target, expected, strict=True)])


def test_results_have_the_strides_that_pytorch_gives():
    shape = (2, 3, 4, 5)
    choices = [
        *layouts(shape).values(),
        sample((5,)),
        sample((3, 1, 1)),
        sample(()),
        sample((4, 1)).expand(shape),
    ]
    xs, ys = map(list, zip(*itertools.product(choices, repeat=2), strict=True))
    assert [y.stride() for y in fe.add(xs, ys)] == [y.stride() for y in oracle.loop("add", xs, ys)]
    assert [y.stride() for y in fe.neg(choices)] == [(-x).stride() for x in choices]
    assert [y.stride() for y in fe.clone(choices)] == [x.clone().stride() for x in choices]


@each("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.float64])
def test_broadcasts(dtype):
    pairs = [
        ((37, 50), (1, 50)),
        ((37, 50), (37, 1)),
        ((37, 50), ()),
        ((5, 1), (1, 300)),
        ((0, 3), (1,)),
    ]
    xs, ys = (samples(shapes, dtype) for shapes in zip(*pairs, strict=True))
    with natively():
        assert_same(fe.mul(xs, ys), oracle.loop("mul", xs, ys))
        assert_same(fe.mul(ys, xs), oracle.loop("mul", ys, xs))


@each("dtype", RARE_TYPES)
@each("case", ELEMENTWISE_CASES)
def test_dtypes_that_pytorch_barely_computes_in(case, dtype):
    lists = operands(case, dtype, [(70,)])
    wide = torch.float32 if dtype.is_floating_point else torch.int64
    try:
        (expected,) = oracle.loop(
            case.name,
            *([x if x.dtype == torch.bool else x.to(wide)] for (x,) in lists),
            **case.options,
        )
    except RuntimeError:
        with pytest.raises(RuntimeError):
            case(*lists)
        return
    with natively():
        (actual,) = case(*lists)
    assert actual.dtype == (dtype if expected.dtype == wide else expected.dtype)
    if dtype == torch.float8_e4m3fn and expected.dtype == wide:
        expected = expected.clamp(-448, 448)
    assert_close([actual.double()], [expected.to(actual.dtype).double()], rtol=1e-6, atol=1e-6)


@each("dtype", INTEGER_TYPES)
@each(
    "name",
    [
        "floor_divide",
        "remainder",
        "fmod",
        "pow",
        "bitwise_left_shift",
        "bitwise_right_shift",
        "mul",
        "sub",
    ],
)
def test_integer_edges(name, dtype):
    info = torch.iinfo(dtype)
    edges = [info.min, info.min + 1, -65, -2, -1, 0, 1, 2, 7, 8, 15, 16, 31, 32, 63, 64, info.max]
    x, y = torch.cartesian_prod(*[torch.tensor(edges).to(dtype)] * 2).unbind(1)
    if name not in ("floor_divide", "remainder", "fmod"):
        assert_same(getattr(fe, name)([x], [y]), oracle.loop(name, [x], [y]))
        return
    # Python's integers are the oracle here, as INT_MIN / -1 can crash PyTorch.
    x, y = x[y != 0], y[y != 0]
    exact = {
        "floor_divide": lambda a, b: a // b,
        "remainder": lambda a, b: a % b,
        "fmod": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    }[name]
    wrapped = [
        (exact(a, b) - info.min) % 2**info.bits + info.min
        for a, b in zip(x.tolist(), y.tolist(), strict=True)
    ]
    assert getattr(fe, name)([x], [y])[0].tolist() == wrapped


def test_a_wide_integer_scalar_wraps_into_a_narrow_tensor():
    xs = [torch.arange(256).to(torch.uint8)]
    for name, scalar in itertools.product(
        ("add", "eq", "lt", "floor_divide"), (300, -1, torch.tensor(300))
    ):
        assert_same(getattr(fe, name)(xs, scalar), oracle.loop(name, xs, scalar))


def test_int64_stays_exact():
    xs = [torch.tensor([2**62 + 1, -(2**62) - 3])]
    assert_same(fe.add(xs, 2**53 + 1, alpha=3), oracle.loop("add", xs, 2**53 + 1, alpha=3))
    assert fe.eq(xs, 2**62)[0].tolist() == [False, False]


@each("exponent", [0, 1, 2, 3, -1, -2, 0.5, -0.5, 2.5])
def test_pow_with_a_number_on_either_side(exponent):
    xs = [torch.tensor([0.0, -0.0, float("inf"), -float("inf"), float("nan")]), sample((99,))]
    assert_close(fe.pow(xs, exponent), [x**exponent for x in xs])
    assert_close(fe.pow(exponent, xs), [exponent**x for x in xs])


@each("dtype", FLOAT_TYPES)
def test_frexp(dtype):
    info = torch.finfo(dtype)
    edges = torch.tensor(
        [0, -0.0, float("inf"), info.max, info.tiny, info.tiny * info.eps], dtype=dtype
    )
    xs = [*samples(dtype=dtype), edges]
    mantissas, exponents = map(list, zip(*map(torch.frexp, xs), strict=True))
    with natively():
        pairs = fe.frexp(xs)
    assert_same([pair.mantissa for pair in pairs], mantissas)
    assert_same([pair.exponent for pair in pairs], exponents)
    out = fe.frexp(xs, out=(clones(xs), [torch.empty_like(e) for e in exponents]))
    assert_same([*out[0], *out[1]], mantissas + exponents)
    assert_same(fe.frexp_(xs), mantissas)


@each("dtype", FLOAT_TYPES)
def test_optional_operands(dtype):
    xs = [torch.tensor([float("nan"), float("inf"), -float("inf"), -1, 2], dtype=dtype)]
    for options in ({"min": 0}, {"max": 1}, {"min": 1, "max": 0}, {"max": samples([(5,)], dtype)}):
        assert_same(fe.clamp(xs, **options), oracle.loop("clamp", xs, **options))
    for options in ({}, {"nan": None}, {"nan": 1.0, "posinf": 2.0}, {"neginf": -3.0}):
        assert_same(fe.nan_to_num(xs, **options), oracle.loop("nan_to_num", xs, **options))


def test_the_default_dtype_is_followed():
    torch.set_default_dtype(torch.float64)
    try:
        assert fe.div([torch.arange(3)], 2)[0].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert fe.div([torch.arange(3)], 2)[0].dtype == torch.float32
