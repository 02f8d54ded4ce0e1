"""The derivative of every row of the op table, in list ops, so that it differentiates again.

A rule takes the gradient `g` of the result, the result `y`, and the op's operands and parameters.
It gives a gradient for each of those in turn; missing ones and None have none. For an elementwise
op the same rule serves forward mode, with a tangent as `g`. Kinks and ties follow PyTorch.
"""

import math
from collections.abc import Callable
from typing import Any

from .._tracing.symbol import Symbol, apply, count

LN2, LN10 = math.log(2), math.log(10)
GELU_SCALE, GELU_CUBIC, GELU_SLOPE = math.sqrt(8 / math.pi), 0.044715, 1.702


def where(condition: Symbol, a: Any, b: Any = 0) -> Symbol:
    return apply("where", condition, a, b)


def zero(g: Symbol) -> Symbol:
    return g.like(0)


def _share(g: Symbol, loses: Symbol, ties: Symbol) -> Symbol:
    return where(loses, 0, where(ties, g / 2, g))


def _extreme(g: Symbol, y: Symbol, x: Symbol) -> tuple[Symbol]:
    chosen = (x == y) | (x.isnan() & y.isnan())
    return (where(chosen, g / chosen.sum().clamp(min=1)),)


def _pow(g: Symbol, y: Symbol, a: Any, b: Any) -> tuple[Symbol, Symbol]:
    by_exponent = g * where((a == 0) & (b >= 0), 0, y * y.like(a).log())
    return where(b == 0, 0, g * (b * a ** (b - 1))), by_exponent


def _prod(g: Symbol, y: Symbol, x: Any) -> tuple[Symbol]:
    # The product of the others. Terms that are zero in value keep the second derivative right.
    is_zero = x == 0
    rest = where(is_zero, 1, x)
    other_zeros = is_zero.sum() - is_zero.long()
    other_zero = where(is_zero, x).sum() - where(is_zero, x)
    return (
        g * rest.prod() / rest * where(other_zeros == 0, 1, where(other_zeros == 1, other_zero)),
    )


def _norm(g: Symbol, y: Any, x: Any, p: Any) -> tuple[Symbol]:
    order = p.builder.nodes[p.node]
    known = order.number if not order.inputs and order.head in ("int", "float") else None
    safe = where(y == 0, 1, y)
    if known == 2:
        return (x / safe * where(y == 0, 0, g),)
    if known == 1:
        return (g * x.sign(),)
    at_extreme = x.sign() * _extreme(g, y, x.abs())[0]
    if known is not None and math.isinf(known):
        return (at_extreme,)
    size = where(x == 0, safe, x.abs()) / safe
    smooth = where((y == 0) | (p == 0), 0, g) * x.sign() * size ** (where(p.isinf(), 1, p) - 1)
    return (smooth if known is not None else where(p.isinf(), at_extreme, smooth),)


def _softplus(g: Symbol, y: Any, x: Any, beta: Any, threshold: Any) -> tuple[Symbol, Symbol]:
    slope, linear = (x * beta).sigmoid(), x * beta > threshold
    return where(linear, g, g * slope), where(linear, 0, g * (x * slope - y) / beta)


def _gated_dx2(x: Any, z: Any, dz: Any, dz2: Any) -> Symbol:
    """The second derivative of x * sigmoid(z), given the first two of z."""
    high, low = z.sigmoid(), (-z).sigmoid()
    return high * low * (2 * dz + x * (dz2 + dz * dz * (low - high)))


def _gelu_tanh_dx2(x: Any) -> Symbol:
    cubic = GELU_SCALE * GELU_CUBIC
    return _gated_dx2(
        x, GELU_SCALE * x + cubic * x**3, GELU_SCALE + 3 * cubic * x * x, 6 * cubic * x
    )


def _mish_dx(x: Any) -> Symbol:
    gate = x.softplus().tanh()
    return gate + x * x.sigmoid() * (1 - gate * gate)


RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda g, y, a, b, alpha: (g, g * alpha, g * b),
    "sub": lambda g, y, a, b, alpha: (g, g * -alpha, -g * b),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (a / b / b)),
    "addcmul": lambda g, y, a, b, c, v: (g, g * (v * c), g * (v * b), g * (b * c)),
    "addcdiv": lambda g, y, a, b, c, v: (g, g * (v / c), g * (-v * (b / c / c)), g * (b / c)),
    "lerp": lambda g, y, a, b, w: (g * (1 - w), g * w, g * (b - a)),
    "sqrt": lambda g, y, x: (g / (2 * y),),
    "abs": lambda g, y, x: (g * x.sign(),),
    "neg": lambda g, y, x: (-g,),
    "reciprocal": lambda g, y, x: (-g * (y * y),),
    "square": lambda g, y, x: (g * (2 * x),),
    "rsqrt": lambda g, y, x: (-0.5 * g * y**3,),
    "cbrt": lambda g, y, x: (g / (3 * y * y),),
    "remainder": lambda g, y, a, b: (g, -g * (a // b)),
    "fmod": lambda g, y, a, b: (g, -g * (a / b).trunc()),
    "pow": _pow,
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "fdim": lambda g, y, a, b: (where(a > b, g), where(a > b, -g)),
    "hypot": lambda g, y, a, b: (g * (a / y), g * (b / y)),
    "copysign": lambda g, y, a, b: (g * (a.sign() * y.sign()), zero(g)),
    "minimum": lambda g, y, a, b: (_share(g, a > b, a == b), _share(g, a < b, a == b)),
    "maximum": lambda g, y, a, b: (_share(g, a < b, a == b), _share(g, a > b, a == b)),
    "clamp_min": lambda g, y, x, low: (where(x >= low, g), where(x < low, g)),
    "clamp_max": lambda g, y, x, high: (where(x <= high, g), where(x > high, g)),
    "clamp": lambda g, y, x, low, high: (
        where((x >= low) & (x <= high), g),
        where((x < low) & (low < high), g),
        where((x > high) | (high < low), g),
    ),
    "exp": lambda g, y, x, scale: (g * y * scale, g * y * x),
    "exp2": lambda g, y, x: (g * y * LN2,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * LN2),),
    "log10": lambda g, y, x: (g / (x * LN10),),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "frexp": lambda g, y, x: (g / y.like(apply("frexp_exponent", x)).exp2(),),
    "erf": lambda g, y, x: (g * x.erf_dx(),),
    "erfc": lambda g, y, x: (-g * x.erf_dx(),),
    "lgamma": lambda g, y, x: (g * apply("polygamma", x, 0),),
    "polygamma": lambda g, y, x, n: (g * apply("polygamma", x, n + 1),),
    "sin": lambda g, y, x: (g * x.cos(),),
    "cos": lambda g, y, x: (-g * x.sin(),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "asin": lambda g, y, x: (g * (1 - x * x).rsqrt(),),
    "acos": lambda g, y, x: (-g * (1 - x * x).rsqrt(),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "atan2": lambda g, y, a, b: tuple(
        where((a == 0) & (b == 0), 0, g * top / (a * a + b * b)) for top in (b, -a)
    ),
    "sinh": lambda g, y, x: (g * x.cosh(),),
    "cosh": lambda g, y, x: (g * x.sinh(),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "asinh": lambda g, y, x: (g * (x * x + 1).rsqrt(),),
    "acosh": lambda g, y, x: (g * (x * x - 1).rsqrt(),),
    "atanh": lambda g, y, x: (g / (1 - x * x),),
    "frac": lambda g, y, x: (g,),
    "relu": lambda g, y, x: (where(y <= 0, 0, g),),
    "sigmoid": lambda g, y, x: (g * (y * (1 - y)),),
    "silu": lambda g, y, x: (g * x.silu_dx(),),
    "gelu": lambda g, y, x: (g * x.gelu_dx(),),
    "gelu_tanh": lambda g, y, x: (g * x.gelu_dx(approximate="tanh"),),
    "gelu_sigmoid": lambda g, y, x: (g * x.gelu_dx(approximate="sigmoid"),),
    "mish": lambda g, y, x: (g * _mish_dx(x),),
    "softplus": _softplus,
    "silu_dx": lambda g, y, x: (g * _gated_dx2(x, x, 1, 0),),
    "gelu_dx": lambda g, y, x: (g * (2 - x * x) * (x * x).exp(scale=-0.5) / math.sqrt(math.tau),),
    "gelu_dx_tanh": lambda g, y, x: (g * _gelu_tanh_dx2(x),),
    "gelu_dx_sigmoid": lambda g, y, x: (g * _gated_dx2(x, GELU_SLOPE * x, GELU_SLOPE, 0),),
    "erf_dx": lambda g, y, x: (g * (-2 * x * y),),
    "nan_to_num": lambda g, y, x, *_: tuple(
        where(case, g) for case in (x.isfinite(), x.isnan(), x == math.inf, x == -math.inf)
    ),
    "where": lambda g, y, condition, a, b: (None, where(condition, g), where(condition, 0, g)),
    "sum": lambda g, y, x: (x.like(g),),
    "mean": lambda g, y, x: (x.like(g / count(x)),),
    "prod": _prod,
    "var": lambda g, y, x, correction: ((x - x.mean()) * (2 * g / (count(x) - correction)),),
    "min": _extreme,
    "max": _extreme,
    "norm": _norm,
    "powsum": lambda g, y, x, p: (g * p * x.sign() * where(x == 0, 1, x.abs()) ** (p - 1),),
    "dot": lambda g, y, a, b: (g * b, g * a),
}

# Steps: flat wherever they have a derivative.
RULES |= dict.fromkeys(
    ("sign", "logb", "ceil", "floor", "trunc", "round", "round_away", "spacing"),
    lambda g, *_: (zero(g),),
)
RULES |= dict.fromkeys(("floor_divide", "div_floor", "div_trunc"), lambda g, *_: (zero(g), zero(g)))

# Conversions pass the gradient through, as in PyTorch.
RULES |= dict.fromkeys(
    ("to", "widen", "as", "like", "assign", "dither", "round_stochastic"),
    lambda g, *_: (g,),
)
