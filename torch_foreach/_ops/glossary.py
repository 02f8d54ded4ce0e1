"""What each argument of the list API means, written once for the `help` of every op."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_SCALAR = "A number, a 0-d tensor, or one value for each entry."
_OPERAND = "Tensors that are matched with `self` by position or by key, and broadcast; or a scalar."
_MATCHED = "Tensors that are matched with `self` by position or by key."

# By name, or by "op.name" where one op differs. An in-place form has the entries of its op.
_MEANINGS = {
    "self": "Tensors in any iterable, mapping or nest of them. An entry that is None is skipped.",
    "out": "Tensors to write the results to, which are then returned.",
    **dict.fromkeys(["other", "tensor1", "tensor2", "tensors1", "exponent"], _OPERAND),
    **dict.fromkeys(["dot.other", "total_dot.other"], f"{_MATCHED} The shapes must be equal."),
    "src": f"{_MATCHED} They are what is copied.",
    "condition": "Bool tensors in any iterable, mapping or nest of them.",
    "where.self": "The values where `condition` holds: tensors, or out of place also a scalar.",
    "where.other": "The values elsewhere: tensors or a scalar.",
    "weight": "How far to go, from 0 at `self` to 1 at `tensors1`: tensors or a scalar.",
    "min": "The lower bound: tensors, a scalar, or None for no bound.",
    "max": "The upper bound: tensors, a scalar, or None for no bound.",
    "alpha": f"The factor of `other`. {_SCALAR}",
    "value": f"The factor of the second term. {_SCALAR}",
    "scale": f"The factor of `self`. {_SCALAR}",
    **dict.fromkeys(["fill.value", "fill_value"], f"What every element becomes. {_SCALAR}"),
    "beta": f"The sharpness of the bend. {_SCALAR}",
    "threshold": f"The value of `beta * self` above which the result is `self`. {_SCALAR}",
    "nan": f"What NaN becomes. {_SCALAR}",
    "posinf": "What infinity becomes: a scalar, or None for the dtype's largest value.",
    "neginf": "What -infinity becomes: a scalar, or None for the dtype's lowest value.",
    "rounding_mode": 'None for true division, "floor" to round down, "trunc" towards zero.',
    "approximate": '"none" for the exact function, or "tanh" or "sigmoid" for a cheaper formula.',
    "non_blocking": "Whether a copy between devices may finish after the call returns.",
    "memory_format": "The layout of the results. By default it is each entry's own.",
    # Reductions
    "ord": "The power of the magnitudes. In a norm, inf gives the largest; 0 counts non-zeros.",
    "correction": "What is taken from the count: 1 for a sample, 0 for a population.",
    "dim": "The dimensions of each entry to reduce. None is all of them.",
    "keepdim": "Whether the reduced dimensions stay, with size 1.",
    "stack": "Whether to give one 1-D tensor, with a value for each entry that is not None.",
    "dtype": "The dtype of the results. By default it follows from the arguments, as in PyTorch.",
    # Creation
    "shapes": "A shape for each result, in any iterable, mapping or nest of them.",
    "sizes": "For each result, its size or a pair of its rows and columns.",
    "device": "The device of the results. By default it is each entry's own, or PyTorch's default.",
    "requires_grad": "Whether autograd records what is done with the results.",
    # Movement
    "cast.dtype": 'The dtype of the results, or "tf32".',
    "rounding": 'To the "nearest" value, towards "zero", or "stochastic", which has no bias.',
    "saturate": 'Whether to clamp to the range of `dtype`; "symmetric" makes that even about 0.',
    "flatten.out": "A 1-D tensor to write the result to, which is then returned.",
    "flat": "A 1-D tensor with as many elements as `like` has in all.",
    "like": "Tensors in any iterable, mapping or nest of them, which the results resemble.",
    "dims": "The dimensions to reverse.",
    "pad": "The amounts before and after each dimension, starting from the last.",
    "mode": 'Only "constant".',
    "pad.value": f"What the new elements are; 0 by default. {_SCALAR}",
    "index": f"{_MATCHED} They hold int64 positions, and give the results their shapes.",
    # Random ops
    "from_": f"The lowest value. {_SCALAR}",
    "to": f"The bound that values stay below. {_SCALAR}",
    "mean": f"The mean of the values. {_SCALAR}",
    "std": f"Their standard deviation. {_SCALAR}",
    "p": f"The probability that an element becomes 0. {_SCALAR}",
    "training": "If False, the values stay as they are.",
    "generator": "Where the call's one seed is drawn. By default it is PyTorch's CPU generator.",
    # Rows
    "softmax.dim": "The dimension along which the results add up to 1.",
    "normalized_shape": "The sizes of the last dimensions, over which the mean is taken.",
    "rms_norm.weight": f"{_MATCHED} They scale the results.",
    "eps": "What is added to the mean square. By default it is the precision of the dtype.",
    "mat2": f"{_MATCHED} They are the matrices on the right.",
    # Clipping and models
    "tensors": "One tensor, or tensors in any iterable, mapping or nest of them.",
    "parameters": "One tensor or a container of them. Those with no `.grad` are skipped.",
    "max_norm": "The largest total norm that the gradients may keep.",
    "total_norm": "The gradients' norm, as `get_total_norm` gives it.",
    "norm_type": 'The order of the norm; "inf" gives the largest magnitude.',
    "error_if_nonfinite": "Whether to raise if the norm is NaN or infinite.",
    "clip_value": "The largest magnitude that an element may keep.",
    "foreach": "PyTorch's choice between its two paths. Here there is one, whatever its value.",
    "model": "A module or a state dict. Nested state gets dotted names.",
}


@functools.cache
def _item(name: str, meaning: str) -> str:
    return textwrap.fill(f"    {name}: {meaning}", 96, subsequent_indent=" " * 8)


def add_section(documented: Any, title: str, meanings: Mapping[str, str]) -> None:
    """Puts a list of arguments into a docstring, before any example."""
    prose, prompt, example = inspect.cleandoc(documented.__doc__ or "").partition(">>>")
    lines = [prose.rstrip(), "", f"{title}:", *map(_item, meanings, meanings.values())]
    documented.__doc__ = "\n".join([*lines, "", prompt + example]).rstrip()


def explained(function: F, aliases: Mapping[str, str] | None = None) -> F:
    """Adds the meaning of each argument to the function's docstring."""
    code, op, aliases = function.__code__, function.__name__.removesuffix("_"), aliases or {}

    def meaning(name: str) -> str:
        if name in aliases:
            return f"`torch._foreach_*`'s keyword for `{aliases[name]}`. Give just one of them."
        return _MEANINGS.get(f"{op}.{name}") or _MEANINGS[name]

    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    add_section(function, "Args", {name: meaning(name) for name in names})
    return function
