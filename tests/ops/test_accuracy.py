"""Holds each function to the bound in its row of the table."""

import itertools
import math

import mpmath
import oracle
import pytest
import torch
from support import ELEMENTWISE_CASES, each, output_of

from torch_foreach._core.table import FLOATS, OPS, ULP_OF_TERMS

CASES = [
    c for c in ELEMENTWISE_CASES if c.op.domain & FLOATS and c.name not in ("where", "nan_to_num")
]
# These step at rounded quotients, so their meaning is PyTorch's in the same precision.
STEPPED = [c for c in CASES if c.name == "floor_divide" or "rounding_mode" in c.options]
SMOOTH = [c for c in CASES if c not in STEPPED]


def accuracy(case):
    return OPS["_".join([case.name, *case.options.values()])].accuracy


def edges(dtype):
    info = torch.finfo(dtype)
    sizes = [
        0,
        info.tiny * info.eps,
        info.tiny / 2,
        info.tiny,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        info.max,
        math.inf,
    ]
    return torch.tensor([*sizes, *(-float(x) for x in sizes), math.nan], dtype=dtype)


def spread(dtype, count):
    """Bit patterns from the whole range, and more values from where functions do something."""
    bits = {torch.float32: torch.int32, torch.float64: torch.int64}[dtype]
    anywhere = torch.randint(
        torch.iinfo(bits).min, torch.iinfo(bits).max, (count,), dtype=bits
    ).view(dtype)
    near = [
        (torch.rand(count, dtype=torch.float64) * 2 - 1).mul(size).to(dtype) for size in (1, 6, 110)
    ]
    values = torch.cat([anywhere.nan_to_num(math.nan, math.inf, -math.inf), *near])
    return values[torch.randperm(len(values))]


def inputs(case, dtype, count):
    corners = torch.tensor(
        list(itertools.product(edges(dtype).tolist(), repeat=case.op.operands)), dtype=dtype
    )
    return [torch.cat([column, spread(dtype, count)]) for column in corners.unbind(1)]


def worst_error(actual, exact, floor=0.0):
    """In units of the last place of `actual`'s dtype. NaN, infinity and zero's sign must agree."""
    info, rounded = torch.finfo(actual.dtype), exact.to(actual.dtype)
    assert torch.equal(actual.isnan(), exact.isnan())
    assert torch.equal(actual[exact.isinf()], rounded[exact.isinf()])
    zeros = (exact == 0) & (actual == 0) & (torch.as_tensor(floor) == 0)
    assert torch.equal(actual[zeros].signbit(), exact[zeros].signbit())
    size = exact.abs().clamp(min=floor).clamp(info.tiny, info.max)
    ulp = torch.ldexp(torch.full_like(size, info.eps / 2), size.frexp().exponent.clamp(-960, 1023))
    beyond = info.max * (1 + info.eps / 2)  # where infinity would lie, were it a number
    error = (actual.double().clamp(-beyond, beyond) - exact.clamp(-beyond, beyond)).abs() / ulp
    return error[exact.isfinite()].max().item()


def assert_within_bound(case, arguments, extra=0.0):
    (actual,) = case(*([x] for x in arguments))
    (exact,) = oracle.loop(case.name, *([x.double()] for x in arguments), **case.options)
    if not actual.is_floating_point():
        assert torch.equal(actual, exact)
        return
    kind, ulps, floor = accuracy(case)
    keep = torch.ones_like(exact, dtype=torch.bool)
    if kind == ULP_OF_TERMS:  # float64 does not overflow where the terms do
        a, b, c = (x.double() for x in arguments)
        terms = {"addcmul": b * c, "addcdiv": b / c, "lerp": (c.abs() + 1) * (a.abs() + b.abs())}
        floor = torch.maximum(a.abs(), terms[case.name].abs())
        keep = floor < torch.finfo(actual.dtype).max
        floor = floor[keep]
    elif case.op.family == "Activation":  # at infinity the formulas are 0 * inf
        keep = arguments[0].abs() < 1e30
    if case.name in ("minimum", "maximum", "clamp", "clamp_min", "clamp_max", "relu", "remainder"):
        exact = torch.where(
            exact == 0, actual.double() * 0, exact
        )  # PyTorch's zero has no one sign
    bound = ulps + 1e-6 if actual.itemsize >= 4 else 0.5 + ulps * 2**-12
    assert worst_error(actual[keep], exact[keep], floor) <= bound + extra


@each("case", SMOOTH)
def test_float32_against_float64(case):
    assert_within_bound(case, inputs(case, torch.float32, 50_000))


@each("dtype", [torch.bfloat16, torch.float16])
@each("case", [case for case in SMOOTH if case.op.operands == 1])
def test_every_16_bit_value(case, dtype):
    assert_within_bound(case, [torch.arange(2**16).to(torch.int16).view(dtype)])


@each("dtype", [torch.float32, torch.float64])
@each("case", STEPPED)
def test_stepped_divisions(case, dtype):
    a, b = inputs(case, dtype, 10_000)
    keep = (a / b).abs().nan_to_num() < 1e30  # past that, PyTorch's vector fmod gives NaN
    a, b = a[keep], b[keep]
    (expected,) = oracle.loop(case.name, [a], [b], **case.options)
    torch.testing.assert_close(case([a], [b])[0], expected, rtol=0, atol=0, equal_nan=True)


def sigmoid(x):
    return 1 / (1 + mpmath.exp(-x))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * sigmoid(mpmath.sqrt(8 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3))
    return x * (sigmoid(mpmath.mpf("1.702") * x) if approximate == "sigmoid" else mpmath.ncdf(x))


EXACT = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
    "remainder": lambda a, b: a - b * mpmath.floor(a / b),
    "fma": lambda a, b, c: a * b + c,
    "fdim": lambda a, b: max(a - b, 0),
    "pow": mpmath.power,
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "lgamma": lambda x: mpmath.log(abs(mpmath.gamma(x))),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": gelu,
    "mish": lambda x: x * mpmath.tanh(mpmath.log1p(mpmath.exp(x))),
    "softplus": lambda x: x if x > 20 else mpmath.log1p(mpmath.exp(x)),
    "silu_dx": lambda x: mpmath.diff(lambda t: t * sigmoid(t), x),
    "gelu_dx": lambda x, **options: mpmath.diff(lambda t: gelu(t, **options), x),
    "erf_dx": lambda x: 2 / mpmath.sqrt(mpmath.pi) * mpmath.exp(-x * x),
}


@each("case", [c for c in SMOOTH if accuracy(c).ulps and accuracy(c).kind != ULP_OF_TERMS])
def test_float64_against_mpmath(case):
    sizes = torch.tensor([1e-8, 1, 1, 6, 6, 110], dtype=torch.float64).repeat(50)
    arguments = [(torch.rand_like(sizes) * 2 - 1) * sizes.roll(k) for k in range(case.op.operands)]
    (actual,) = case(*([x] for x in arguments))
    function, (_, ulps, floor) = EXACT.get(case.name) or getattr(mpmath, case.name), accuracy(case)
    with mpmath.workprec(200):
        for result, *point in zip(actual.tolist(), *(x.tolist() for x in arguments), strict=True):
            exact = function(*map(mpmath.mpf, point), **case.options)
            if isinstance(exact, mpmath.mpc):
                assert math.isnan(result)
            elif abs(exact) < 1e308:
                assert abs(result - exact) <= ulps * mpmath.mpf(math.ulp(max(abs(exact), floor))), (
                    point
                )


@each(
    "case", [c for c in SMOOTH if c.op.family != "Activation" and accuracy(c).kind != ULP_OF_TERMS]
)
def test_float64_at_the_edges(case):
    arguments = inputs(case, torch.float64, 0)
    if case.name in ("fma", "fmod", "remainder"):  # the oracle overflows on the way
        keep = torch.stack(
            [(x.abs() < 1e300) & (x.abs() > 1e-300) | (x == 0) | x.isinf() for x in arguments]
        ).all(0)
        arguments = [x[keep] for x in arguments]
    (expected,) = oracle.loop(case.name, *([x] for x in arguments), **case.options)
    actual = case(*([x] for x in arguments))[0]
    torch.testing.assert_close(actual, expected, rtol=1e-15, atol=1e-323, equal_nan=True)


@pytest.mark.parametrize(
    "case", [c for c in SMOOTH if c.op.operands == 1 and accuracy(c).ulps > 0.5], ids=str
)
def test_no_less_accurate_than_pytorch(case):
    x = torch.linspace(-12, 12, 200_001)
    (exact,), (theirs,) = (oracle.loop(case.name, [v], **case.options) for v in (x.double(), x))
    floor = accuracy(case).floor
    # Up to 1 ULP counts as a tie: which of the two neighbours a routine picks varies by machine.
    assert worst_error(case([x])[0], exact, floor) <= max(worst_error(theirs, exact, floor), 1)


def test_a_flushing_mode_does_not_stay_in_a_table():
    code = """
        import torch, torch_foreach as fe
        x = torch.tensor([-90.0]).bfloat16()
        torch.set_flush_denormal(True)
        fe.exp([x])
        torch.set_flush_denormal(False)
        print(torch.equal(fe.exp([x])[0], x.double().exp().bfloat16()))
    """
    assert output_of(code) == "True"
