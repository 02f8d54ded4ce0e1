"""What each op means, in single-tensor PyTorch. It shares no code with the package."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F


def floating(x):
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def from_numpy(function):
    return lambda x: torch.as_tensor(function(floating(x).double().numpy())).to(floating(x).dtype)


def derivative(function):
    def at(x, **options):
        if x.requires_grad:
            return torch.autograd.grad(function(x, **options).sum(), x, create_graph=True)[0]
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            return torch.autograd.grad(function(x, **options).sum(), x)[0]

    return at


def tensor_operands(function):
    """For ops that PyTorch has for tensors only: a number is a 0-d tensor of the common dtype."""

    def call(x, *rest, **options):
        rest = [
            y if torch.is_tensor(y) else torch.tensor(y, dtype=torch.result_type(x, y))
            for y in rest
        ]
        return function(x, *rest, **options)

    return call


def gelu(x, approximate="none"):
    if approximate == "sigmoid":
        F.gelu(x)  # for its dtype check
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate=approximate)


def logb(x):
    x = floating(x)
    ordinary = x.isfinite() & (x != 0)
    return torch.where(ordinary, x.double().frexp().exponent - 1, x.double().abs().log2()).to(
        x.dtype
    )


def ilogb(x):
    return logb(floating(x).double()).nan_to_num(-(2**31), 2**31 - 1, -(2**31)).int()


def round_away(x):
    if not x.is_floating_point():
        return x.round()
    return torch.where(x.frac().abs() == 0.5, x.trunc() + x.sign(), x.round())


def lerp(start, end, weight):
    """`torch.lerp`, but with promotion, which it lacks."""
    dtype = (start * end * weight).dtype
    convert = lambda x: x.to(dtype) if torch.is_tensor(x) else x  # noqa: E731
    return tensor_operands(torch.lerp)(start.to(dtype), convert(end), convert(weight))


def fma(a, b, c):
    dtype = (a * b + c).dtype
    if dtype == torch.bool:
        raise NotImplementedError
    wide = torch.float64 if dtype.is_floating_point else dtype
    a, b, c = (
        torch.as_tensor(x, dtype=None if torch.is_tensor(x) else wide).to(wide) for x in (a, b, c)
    )
    return (a * b + c).to(dtype)


def fdim(a, b):
    dtype = (a / b).dtype
    a, b = a.to(dtype), b.to(dtype) if torch.is_tensor(b) else b
    return torch.where(a <= b, 0, a - b)


def over_dims(function):
    """Extends a reduction over one dimension to any."""

    def reduce(x, dim=None, keepdim=False, **options):
        dims = range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
        dims = sorted(d % x.dim() for d in dims) if x.dim() else []
        kept = [d for d in range(x.dim()) if d not in dims]
        rows = x.permute(kept + dims).reshape(
            *(x.shape[d] for d in kept), math.prod(x.shape[d] for d in dims)
        )
        result = function(rows, dim=-1, **options)
        return (
            result.reshape([1 if d in dims else n for d, n in enumerate(x.shape)])
            if keepdim
            else result
        )

    return reduce


def bitwise_fold(ufunc):
    def reduce(x, dim):
        torch.bitwise_and(x, x)  # for its dtype check
        return torch.as_tensor(np.asarray(ufunc.reduce(x.numpy(), axis=dim, dtype=x.numpy().dtype)))

    return over_dims(reduce)


def dot(a, b, **over):
    dtype = torch.result_type(a, b)
    if dtype == torch.bool:
        raise NotImplementedError
    return over_dims(torch.sum)(a * b, **over).to(dtype)


def powsum(x, ord=2, **over):
    torch.linalg.vector_norm(x)  # for its dtype check
    return over_dims(torch.sum)(x.abs() ** ord, **over)


SPECIAL = {
    "lerp": lerp,
    "cbrt": from_numpy(np.cbrt),
    "fma": fma,
    "fdim": fdim,
    "exp": lambda x, scale=1: torch.exp(floating(x) * scale),
    "logb": logb,
    "ilogb": ilogb,
    "round_away": round_away,
    "gelu": gelu,
    "silu_dx": derivative(F.silu),
    "gelu_dx": derivative(gelu),
    "erf_dx": lambda x: derivative(torch.erf)(floating(x)),
    "minimum": lambda x, y: torch.minimum(x, y) if torch.is_tensor(y) else x.clamp(max=y),
    "maximum": lambda x, y: torch.maximum(x, y) if torch.is_tensor(y) else x.clamp(min=y),
    **{name: getattr(F, name) for name in ("silu", "mish", "softplus")},
    **{
        name: tensor_operands(getattr(torch, name))
        for name in (
            "addcmul",
            "addcdiv",
            "hypot",
            "atan2",
            "logical_and",
            "logical_or",
            "logical_xor",
        )
    },
    **{
        name: over_dims(getattr(torch, name))
        for name in ("sum", "mean", "prod", "var", "all", "any", "argmin", "argmax")
    },
    "min": over_dims(torch.amin),
    "max": over_dims(torch.amax),
    "norm": lambda x, ord=2, **over: over_dims(torch.linalg.vector_norm)(x, ord=ord, **over),
    "bitwise_all": bitwise_fold(np.bitwise_and),
    "bitwise_any": bitwise_fold(np.bitwise_or),
    "powsum": powsum,
    "dot": dot,
}


def single(name):
    return SPECIAL.get(name) or getattr(torch, name, None) or getattr(F, name)


def loop(name, *arguments, **options):
    """A list is taken apart entry by entry. Anything else goes to every entry."""
    count = len(next(a for a in arguments if isinstance(a, (list, tuple))))
    pick = lambda value, e: value[e] if isinstance(value, list) else value  # noqa: E731
    return [
        single(name)(
            *(pick(a, e) for a in arguments), **{k: pick(v, e) for k, v in options.items()}
        )
        for e in range(count)
    ]


def widened(name, *arguments, **options):
    """The loop with narrow floats computed in float32 and rounded once, as the contract says."""

    def widen(value):
        if isinstance(value, list):
            return [widen(item) for item in value]
        narrow = torch.is_tensor(value) and value.is_floating_point() and value.itemsize < 4
        return value.float() if narrow else value

    dtypes = [y.dtype for y in loop(name, *arguments, **options)]
    results = loop(name, *map(widen, arguments), **options)
    return list(map(functools.partial(torch.Tensor.to), results, dtypes))
