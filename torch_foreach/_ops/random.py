"""Random ops. A call draws one seed from torch's generator; every value then follows from that
seed, the entry and the element's row-major position."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import keyed, normalise, tensor_lists, unspent
from .._core.call import NUMBER, SEQUENCES, form_of
from .._core.private_torch import has_values
from .._tracing.fuse import kernel
from .._tracing.symbol import Symbol, apply
from .api import FUNCTIONS
from .library import define_composite, write_out


def draw_seed(generator: torch.Generator | None) -> Tensor:
    if generator is None:
        return torch.randint(2**62, (), device="cpu")
    return torch.randint(2**62, (), generator=generator, device=generator.device).cpu()


def noise(x: Symbol, key: Any) -> Any:
    """Uniform in [0, 1), with 24 random bits, in the shape of x."""
    return Symbol(x.builder, x.builder.add("noise", key.node, x.peek()))


def _unit(x: Symbol, key: Any, wide: bool) -> Any:
    """As `noise`, but with all 53 bits of a float64 if `wide`. It uses three keys."""
    if not wide:
        return noise(x, key)
    high, middle, low = (noise(x, key + k).double() for k in range(3))
    return high + middle * 2.0**-24 + (low * 32).floor() * 2.0**-53


@kernel
def _uniform_(self: Any, *, from_: Any, to: Any, wide: bool, seed: Any, entry: Any) -> None:
    value = self.like(from_ + (to - from_) * _unit(self, seed + 8 * entry, wide))
    self.copy_(torch.where(value < to, value, self.like(from_)))  # rounding may reach `to`


@kernel
def _normal_(self: Any, *, mean: Any, std: Any, wide: bool, seed: Any, entry: Any) -> None:
    key = seed + 8 * entry
    standard = apply("gaussian", _unit(self, key, wide), _unit(self, key + 3, wide))
    self.copy_(mean + standard * std)


def _dropped(self: Any, *, p: Any, seed: Any, entry: Any) -> Any:
    return self * (noise(self, seed + entry) >= p) * torch.where(p < 1, 1 / (1 - p), 0.0)


@kernel
def _dropout(self: Any, *, p: Any, seed: Any, entry: Any) -> Any:
    return _dropped(self, p=p, seed=seed, entry=entry)


@kernel
def _dropout_(self: Any, *, p: Any, seed: Any, entry: Any) -> None:
    self.copy_(_dropped(self, p=p, seed=seed, entry=entry))


def _as_doubles(values: list[Any]) -> Tensor:
    numbers = [v.tolist() if isinstance(v, Tensor) else v for v in values]
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def _require(
    name: str,
    holds: Callable[..., Any],
    complaint: str,
    scalars: Sequence[Any],
    error: type[Exception] = RuntimeError,
) -> None:
    """Scalars that are tensors cannot be looked at while compiling."""
    if any([form_of(value) is not NUMBER for value in scalars]):
        if torch.compiler.is_dynamo_compiling():
            return
        columns = [x if isinstance(x, list) else [x] for x in scalars]
        if not all(has_values(v) for column in columns for v in column if isinstance(v, Tensor)):
            return
        if holds(*map(_as_doubles, columns)).all():
            return
    elif holds(*scalars):
        return
    raise error(f"foreach.{name}: {complaint}")


def _floats(
    name: str, self: Any, scalars: dict[str, Any], checks: bool = True
) -> tuple[Any, list[Tensor], list[Any]]:
    """The keys if any, the tensors, and the scalars in the engine's forms."""
    keys, (tensors,) = tensor_lists(name, ["self"], [self])
    values = list(scalars.values())
    if not all([type(value) in (int, float) for value in values]):
        flags = [False] + [True] * len(values)
        values = normalise(name, ["self", *scalars], flags, [keyed(keys, tensors), *values])[1][1:]
    for dtype in {x.dtype for x in tensors}:
        if checks and not dtype.is_floating_point and not dtype.is_complex:
            entry = [x.dtype for x in tensors].index(dtype)
            raise RuntimeError(f"foreach.{name}: self[{entry}] is {dtype}, not a float")
    return keys, tensors, values


def _fill(
    function: Any, keys: Any, tensors: list[Tensor], scalars: dict[str, Any], generator: Any
) -> None:
    dtypes = {x.dtype for x in tensors}
    if any([dtype.is_complex for dtype in dtypes]):
        tensors = [torch.view_as_real(x) if x.is_complex() else x for x in tensors]
    wide = torch.float64 in dtypes or torch.complex128 in dtypes
    entries = list(range(len(tensors)))
    function(keyed(keys, tensors), **scalars, wide=wide, seed=draw_seed(generator), entry=entries)


def uniform_(
    self: Any, from_: Any = 0, to: Any = 1, *, generator: torch.Generator | None = None
) -> Any:
    """Fills each tensor with values that are uniform in `[from_, to)`, and returns the list."""
    keys, tensors, bounds = _floats("uniform_", self, {"from_": from_, "to": to})
    top = min(
        [torch.finfo(dtype).max for dtype in {x.dtype for x in tensors}] + [sys.float_info.max]
    )
    _require(
        "uniform_",
        lambda a, b: (a <= b) & (a >= -top) & (b <= top) & (b - a <= top),
        "from_ must be at most to, with both and their distance finite in every entry's dtype",
        bounds,
    )
    _fill(_uniform_, keys, tensors, {"from_": bounds[0], "to": bounds[1]}, generator)
    return unspent(self, tensors)


def normal_(
    self: Any, mean: Any = 0, std: Any = 1, *, generator: torch.Generator | None = None
) -> Any:
    """Fills each tensor with normally distributed values, and returns the list."""
    keys, tensors, (mean, std) = _floats("normal_", self, {"mean": mean, "std": std})
    _require("normal_", lambda std: std >= 0, "std must not be negative or NaN", [std])
    if any([dtype.is_complex for dtype in {x.dtype for x in tensors}]):
        # The two parts of a complex number share its variance.
        each = (
            std
            if form_of(std) in SEQUENCES or (isinstance(std, Tensor) and std.dim())
            else [std] * len(tensors)
        )
        std = [s * 0.5**0.5 if x.is_complex() else s for x, s in zip(tensors, each, strict=True)]
    _fill(_normal_, keys, tensors, {"mean": mean, "std": std}, generator)
    return unspent(self, tensors)


def _dropout_arguments(
    name: str, self: Any, p: Any, training: bool
) -> tuple[Any, list[Tensor], Any]:
    keys, tensors, (p,) = _floats(name, self, {"p": p}, checks=training)
    _require(name, lambda p: (p >= 0) & (p <= 1), "p must be between 0 and 1", [p], ValueError)
    return keyed(keys, tensors), tensors, p


def dropout(
    self: Any,
    p: Any = 0.5,
    training: bool = True,
    *,
    generator: torch.Generator | None = None,
    out: Any = None,
) -> Any:
    """Zeroes each element with probability `p`, and scales the rest by `1 / (1 - p)`.

    Backward draws the mask again from its seed, so no mask is stored.
    """
    source, tensors, p = _dropout_arguments("dropout", self, p, training)
    if training:
        results = _dropout(source, p=p, seed=draw_seed(generator), entry=list(range(len(tensors))))
    else:
        results = FUNCTIONS["clone"](source)
    return results if out is None else write_out("dropout", results, out)


def dropout_(
    self: Any, p: Any = 0.5, training: bool = True, *, generator: torch.Generator | None = None
) -> Any:
    """`dropout` in place. Returns the list."""
    source, tensors, p = _dropout_arguments("dropout_", self, p, training)
    if training:
        _dropout_(source, p=p, seed=draw_seed(generator), entry=list(range(len(tensors))))
    return unspent(self, tensors)


def _register() -> None:
    def returning_nothing(function: Callable[..., Any]) -> Callable[..., None]:
        def run(*arguments: Any, **named: Any) -> None:
            function(*arguments, **named)

        return run

    tail, drops = "*, Generator? generator=None", "float p=0.5, bool training=True"
    for function, scalars in {
        uniform_: "float from_=0, float to=1",
        normal_: "float mean=0, float std=1",
        dropout_: drops,
    }.items():
        schema = f"{function.__name__}(Tensor(a!)[] self, {scalars}, {tail}) -> ()"
        define_composite(schema, returning_nothing(function))
    define_composite(
        f"dropout(Tensor[] self, {drops}, {tail}) -> Tensor[]",
        lambda *arguments, **named: list(dropout(*arguments, **named)),
    )


_register()
