"""PyTorch's multi-tensor ops, and the forms of argument for which they mean what our ops mean."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.call import form_of, spelled

_UNARY = (
    *("abs", "neg", "sign", "reciprocal", "sqrt", "rsqrt", "ceil", "floor", "trunc", "frac"),
    *("round", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
_BINARY = ("minimum", "maximum", "clamp_min", "clamp_max", "pow")

# The letters are those of `Form`, for an op's operands and then its parameters.
FORMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_UNARY, ("L",)),
    **dict.fromkeys(_BINARY, ("LL", "LN", "LM")),
    **dict.fromkeys(("mul", "div"), ("LL", "LN", "LM", "LT")),
    **dict.fromkeys(("add", "sub"), ("LLN", "LNN", "LMN")),
    **dict.fromkeys(("addcmul", "addcdiv"), ("LLLN", "LLLM")),
    "lerp": ("LLL", "LLN", "LLM"),
    "exp": ("LN",),
    "square": ("L",),
}


def apply(name: str, inputs: Sequence[Any], in_place: bool) -> Sequence[Tensor] | None:
    """The results, or None if PyTorch has no list op for this. The lists have one dtype."""
    forms, options = spelled(map(form_of, inputs)), {}
    if forms not in FORMS.get(name, ()) or inputs[0][0].dtype == torch.bool:
        return None
    if name == "square":
        name, inputs = "mul", [inputs[0], inputs[0]]
    elif name in ("add", "sub", "exp"):
        *inputs, factor = inputs
        if forms == "LLN":
            options["alpha"] = factor
        elif factor != 1:
            return None
    if in_place:
        getattr(torch, f"_foreach_{name}_")(*inputs, **options)
        return inputs[0]
    return getattr(torch, f"_foreach_{name}")(*inputs, **options)


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def converted(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Copies, each with its own storage."""
    copies = [torch.empty_like(x, dtype=dtype) for x in tensors]
    copy(copies, tensors)
    return copies


def norms(tensors: Sequence[Tensor], order: float) -> Sequence[Tensor]:
    """In float64."""
    return torch._foreach_norm(list(tensors), order, dtype=torch.float64)
