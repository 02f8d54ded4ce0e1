"""Each row of the op table as one line of Triton. The names that they call are in functions.py."""

import math
from typing import NamedTuple

_LIBDEVICE = (
    *("exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh"),
)

# x, y, z and w are the operands and then the parameters, as blocks of one dtype. A pair holds the
# lines for floats and for integers. What is None or absent here runs as a chain.
ELEMENTWISE: dict[str, str | tuple[str, str | None]] = {
    "add": ("tl.fma(y, z, x)", "x + y * z"),
    "sub": ("tl.fma(y, z * -1, x)", "x - y * z"),
    "mul": "x * y",
    "div": "divide(x, y)",
    "div_floor": ("floor_divide(x, y)", "x // y - overshoots(x % y, y).to(x.dtype)"),
    "div_trunc": ("trunc(divide(x, y))", "x // y"),
    "addcmul": ("tl.fma(w * y, z, x)", "x + w * y * z"),
    "addcdiv": "x + divide(w * y, z)",
    "lerp": "tl.fma(tl.where(tl.abs(z) < 0.5, z, z - 1), y - x, tl.where(tl.abs(z) < 0.5, x, y))",
    "sqrt": "sqrt(x)",
    # Arithmetic
    "abs": "tl.abs(x)",
    "neg": ("x * -1", "0 - x"),
    "sign": "(x > 0).to(x.dtype) - (x < 0).to(x.dtype)",
    "reciprocal": "reciprocal(x)",
    "square": "x * x",
    "rsqrt": "reciprocal(sqrt(x))",
    "floor_divide": ("floor_divide(x, y)", "x // y - overshoots(x % y, y).to(x.dtype)"),
    "remainder": ("floored(libdevice.fmod(x, y), y)", "floored(x % y, y)"),
    "fmod": ("libdevice.fmod(x, y)", "x % y"),
    "pow": ("libdevice.pow(x, y)", None),
    "fma": ("tl.fma(x, y, z)", "x * y + z"),
    "fdim": "tl.where(x <= y, 0, x - y)",
    "hypot": "libdevice.hypot(x, y)",
    "copysign": "copysign(x, y)",
    "minimum": "minimum(x, y)",
    "maximum": "maximum(x, y)",
    "clamp_min": "maximum(x, y)",
    "clamp_max": "minimum(x, y)",
    "clamp": "minimum(maximum(x, y), z)",
    # Exponential and trigonometric
    **{name: f"libdevice.{name}(x)" for name in _LIBDEVICE},
    "exp": "libdevice.exp(x * y)",
    "cbrt": "cbrt(x)",
    "logb": "logb(x)",
    "ilogb": "tl.where(x != x, -2147483648, tl.clamp(logb(x), -2147483648, 2147483647))",
    "frexp": "libdevice.ldexp(x, 0 - exponent(x))",
    "frexp_exponent": "exponent(x)",
    "atan2": "libdevice.atan2(x, y)",
    # Rounding
    "ceil": ("tl.ceil(x)", "x"),
    "floor": ("tl.floor(x)", "x"),
    "trunc": ("trunc(x)", "x"),
    "frac": "x - trunc(x)",
    "round": ("nearest(x)", "x"),
    "round_away": ("copysign(trunc(x) + trunc(2 * tl.where(isinf(x), 0, x - trunc(x))), x)", "x"),
    # Activation
    "relu": "tl.where(x < 0, 0, x)",
    "sigmoid": "sigmoid(x)",
    "silu": "x * sigmoid(x)",
    "gelu": "x * normal_cdf(x)",
    "gelu_tanh": "x * sigmoid(gelu_cubic(x, 0.044715))",
    "gelu_sigmoid": "x * sigmoid(x * 1.702)",
    "mish": "x * libdevice.tanh(softplus(x))",
    "softplus": "tl.where(x * y > z, x, divide(softplus(x * y), y))",
    "silu_dx": "gated_dx(x, x)",
    "gelu_dx": "normal_cdf(x) + x * libdevice.exp(x * x * -0.5) * 0.3989422804014327",
    "gelu_dx_tanh": "gated_dx(gelu_cubic(x, 0.044715), gelu_cubic(x, 0.134145))",
    "gelu_dx_sigmoid": "gated_dx(x * 1.702, x * 1.702)",
    "erf_dx": "libdevice.exp(x * x * -1) * 1.1283791670955126",
    # Predicate
    "eq": "x == y",
    "ne": "x != y",
    "lt": "x < y",
    "le": "x <= y",
    "gt": "x > y",
    "ge": "x >= y",
    "isnan": "x != x",
    "isinf": ("isinf(x)", "x != x"),
    "isfinite": ("tl.abs(x) < INFINITY", "x == x"),
    "nan_to_num": ("tl.where(x != x, y, tl.where(isinf(x), tl.where(x > 0, z, w), x))", "x"),
    "where": "tl.where(x != 0, y, z)",
    "logical_and": "(x != 0) & (y != 0)",
    "logical_or": "(x != 0) | (y != 0)",
    "logical_xor": "(x != 0) ^ (y != 0)",
    "logical_not": "x == 0",
    # Bitwise
    "bitwise_and": "x & y",
    "bitwise_or": "x | y",
    "bitwise_xor": "x ^ y",
    "bitwise_not": "(0 - x) - 1",
    "bitwise_left_shift": "tl.where(y == shift_count(y), x << shift_count(y), 0)",
    "bitwise_right_shift": "tl.where(y == shift_count(y), x >> shift_count(y), sign_fill(x))",
    # Internal
    "gaussian": f"sqrt(-2 * libdevice.log(1 - x)) * libdevice.cos(y * {2 * math.pi})",
    "noise": "noise(x, start)",
    "dither": "round_stochastic(x, noise(y, start), spacing(x, z, w))",  # z and w as for spacing
    "spacing": "spacing(x, y, z)",
    "round_stochastic": "round_stochastic(x, y, spacing(x, z, w))",
}


class Fold(NamedTuple):
    """A reduction in float64: a term for each element, and how the terms are joined."""

    term: str
    join: str  # "sum", "min" or "max"


# By op and parameter. Launching divides a mean by its count, and takes the root of a 2-norm.
REDUCTIONS: dict[tuple[str, float | None], Fold] = {
    ("sum", None): Fold("x", "sum"),
    ("mean", None): Fold("x", "sum"),
    ("dot", None): Fold("x * y", "sum"),
    ("min", None): Fold("x", "min"),
    ("max", None): Fold("x", "max"),
    ("all", None): Fold("x != 0", "min"),
    ("any", None): Fold("x != 0", "max"),
    ("norm", 0): Fold("x != 0", "sum"),
    ("norm", 1): Fold("tl.abs(x)", "sum"),
    ("norm", 2): Fold("x * x", "sum"),
    ("norm", math.inf): Fold("tl.abs(x)", "max"),
    ("norm", -math.inf): Fold("tl.abs(x)", "min"),
    ("powsum", 1): Fold("tl.abs(x)", "sum"),
    ("powsum", 2): Fold("x * x", "sum"),
}
