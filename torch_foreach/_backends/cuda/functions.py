"""The Triton functions that generated kernels call."""

# mypy: disable-error-code="import-untyped, import-not-found"
import triton
import triton.language as tl
from triton.language.extra import libdevice

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def row_of(table: tl.tensor, block: tl.tensor, stride: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """That of the entry which has this block; see Note [Kernel tables]."""
    entry = tl.load(table + block // stride * width + 3)
    while tl.load(table + (entry + 1) * width) <= block:
        entry += 1
    return table + entry * width


# Memory. `cell` holds the address of a tensor, and `live` masks the lanes of a block that are
# within it. A block is `whole` if they all are, and every tensor starts on a 16-byte boundary.


@triton.jit
def read(
    cell: tl.tensor, start: tl.tensor, live: tl.tensor, dtype: tl.constexpr, whole: tl.constexpr
) -> tl.tensor:
    first = tl.load(cell).to(tl.pointer_type(dtype)) + start
    if whole:
        return tl.load(tl.multiple_of(first, 16) + tl.arange(0, live.shape[0]))
    else:
        return tl.load(first + tl.arange(0, live.shape[0]), live, other=1)


@triton.jit
def read_at(cell: tl.tensor, at: tl.tensor, live: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(tl.load(cell).to(tl.pointer_type(dtype)) + at, live, other=1)


@triton.jit
def write(
    cell: tl.tensor, start: tl.tensor, live: tl.tensor, x: tl.tensor, whole: tl.constexpr
) -> None:
    first = tl.load(cell).to(tl.pointer_type(x.dtype)) + start
    if whole:
        tl.store(tl.multiple_of(first, 16) + tl.arange(0, live.shape[0]), x)
    else:
        tl.store(first + tl.arange(0, live.shape[0]), x, live)


# bfloat16 travels as its bits, as Triton's interpreter does not round it as a device does.


@triton.jit
def from_bfloat16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.uint32, bitcast=True)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(x != x, 0x7FC0, nearest).to(tl.uint16)


# Joins, along the first dimension, and merges of two results. Triton's own maximum and minimum
# pass over NaN.


@triton.jit
def join_sum(terms: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(live, terms, 0), 0)


@triton.jit
def join_max(terms: tl.tensor, live: tl.tensor) -> tl.tensor:
    nan = join_sum(terms, live & (terms != terms))
    return tl.where(nan != nan, nan, tl.max(tl.where(live, terms, -INFINITY), 0))


@triton.jit
def join_min(terms: tl.tensor, live: tl.tensor) -> tl.tensor:
    return join_max(terms * -1, live) * -1


@triton.jit
def merge_sum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x + y


@triton.jit
def merge_max(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return maximum(x, y)


@triton.jit
def merge_min(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return minimum(x, y)


# Maths. For float32, Triton's `/` and `tl.sqrt` are approximations.


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        return tl.div_rn(x, y)
    else:
        return x / y


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@triton.jit
def copysign(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    bits = y.to(tl.int32 if y.dtype == tl.float32 else tl.int64, bitcast=True)
    return tl.where(bits < 0, tl.abs(x) * -1, tl.abs(x))


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return divide(tl.full(x.shape, 1, x.dtype), x)


@triton.jit
def isinf(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) == INFINITY


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where((y < x) | (y != y), y, x)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where((y > x) | (y != y), y, x)


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


# AMD's libdevice lacks the next three.


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    whole = tl.full(x.shape, 8388608 if x.dtype == tl.float32 else 4503599627370496, x.dtype)
    return tl.where(tl.abs(x) < whole, copysign(tl.abs(x) + whole - whole, x), x)


@triton.jit
def logb(x: tl.tensor) -> tl.tensor:
    finite = tl.where(x == 0, -INFINITY, libdevice.ilogb(x).to(x.dtype))
    return tl.where(tl.abs(x) < INFINITY, finite, tl.abs(x))


@triton.jit
def cbrt(x: tl.tensor) -> tl.tensor:
    """A step of Newton's method makes up for the rounding of the exponent."""
    third = reciprocal(tl.full(x.shape, 3, x.dtype))
    root = libdevice.pow(tl.abs(x), third)
    root += (divide(tl.abs(x), root * root) - root) * third
    return tl.where((x != 0) & (tl.abs(x) < INFINITY), copysign(root, x), x)


@triton.jit
def overshoots(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Where a truncated division, which left `rest`, lies above the floored one."""
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


@triton.jit
def floored(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.where(overshoots(rest, divisor), rest + divisor, rest)


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    rest, quotient = libdevice.fmod(x, y), divide(x, y)
    nearly = divide(x - rest, y) - overshoots(rest, y).to(x.dtype)
    whole = tl.floor(nearly) + (nearly - tl.floor(nearly) > 0.5).to(x.dtype)
    return tl.where(y == 0, quotient, tl.where(nearly == 0, copysign(nearly, quotient), whole))


@triton.jit
def exponent(x: tl.tensor) -> tl.tensor:
    """That of `frexp`."""
    return tl.where((x != 0) & (tl.abs(x) < INFINITY), libdevice.ilogb(x) + 1, 0).to(tl.int32)


@triton.jit
def shift_count(count: tl.tensor) -> tl.tensor:
    """The count, wrapped into the range in which a shift is defined."""
    return count & (count.dtype.primitive_bitwidth - 1)


@triton.jit
def sign_fill(x: tl.tensor) -> tl.tensor:
    """What is left when every bit is shifted out to the right."""
    return 0 - (x < 0).to(x.dtype)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    decay = libdevice.exp(tl.abs(x) * -1)
    return divide(tl.where(x < 0, decay, 1), decay + 1)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x) + libdevice.log1p(libdevice.exp(tl.abs(x) * -1))


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    return libdevice.erfc(x * -0.7071067811865476) * 0.5


@triton.jit
def gelu_cubic(x: tl.tensor, cubic: tl.constexpr) -> tl.tensor:
    """The argument of tanh in gelu, doubled for a sigmoid."""
    return x * (x * x * cubic + 1) * 1.5957691216057308


@triton.jit
def gated_dx(z: tl.tensor, x_dz: tl.tensor) -> tl.tensor:
    """The derivative of `x * sigmoid(z)`, given x times the derivative of z."""
    slope = sigmoid(z) * sigmoid(z * -1)
    return sigmoid(z) + tl.where(slope == 0, 0, x_dz * slope)


# Stochastic rounding.


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    """SplitMix64's finaliser: each bit of the input flips each bit of the result half the time."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def noise(key: tl.tensor, start: tl.tensor) -> tl.tensor:
    position = (start + tl.arange(0, key.shape[0]) + 1).to(tl.uint64)
    bits = mix(mix(key.to(tl.uint64)) + position * 0x9E3779B97F4A7C15)
    return (bits >> 40).to(tl.uint32).to(tl.float32) * (1 / 16777216)


@triton.jit
def spacing(x: tl.tensor, epsilon: tl.tensor, smallest: tl.tensor) -> tl.tensor:
    """The gap between neighbours around x in a float format with this epsilon and least value."""
    if x.dtype == tl.float32:
        field = tl.minimum((x.to(tl.int32, bitcast=True) >> 23) & 0xFF, 0xFE) << 23
    else:
        field = tl.minimum((x.to(tl.int64, bitcast=True) >> 52) & 0x7FF, 0x7FE) << 52
    return maximum(field.to(x.dtype, bitcast=True) * epsilon, smallest)


@triton.jit
def round_stochastic(x: tl.tensor, chance: tl.tensor, gap: tl.tensor) -> tl.tensor:
    steps = divide(tl.abs(x), gap)
    below = tl.floor(steps)
    return copysign((below + (chance < steps - below).to(x.dtype)) * gap, x)
