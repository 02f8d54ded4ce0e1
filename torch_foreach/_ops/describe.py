"""How a row of the op table looks to a user: its name, parameters, types and docstring."""

from .._core.table import (
    COMPOSED,
    ELEMENTWISE,
    FUNCTIONAL,
    IN_PLACE,
    OPTION,
    OUT,
    REDUCTION,
    SUMMED,
    ULP_OF_TERMS,
    Accuracy,
    Op,
)

_OPTION_TYPES = {
    "rounding_mode": 'Literal["floor", "trunc"] | None',
    "approximate": 'Literal["none", "tanh", "sigmoid"]',
    "dim": "int | Sequence[int] | None",
    "dtype": "torch.dtype | None",
    "memory_format": "torch.memory_format | None",
}


def function_name(op: Op, variant: int) -> str:
    return op.name + "_" if variant == IN_PLACE else op.name


def aliases(op: Op) -> dict[str, str]:
    """Keywords that `torch._foreach_*` has for a field, with the field's own name."""
    return {
        alias: field.name
        for overload in op.overloads
        for alias, field in zip(overload.names, op.fields, strict=True)
        if alias != field.name
    }


def parameters(op: Op, variant: int) -> list[str]:
    """The items of the function's signature."""
    renamed = aliases(op)
    positional: list[str] = []
    keywords: list[str] = []
    for field in op.fields:
        default = field.default or ("None" if field.name in renamed.values() else "")
        item = f"{field.name}={default}" if default else field.name
        (keywords if field.keyword_only else positional).append(item)
    if variant == FUNCTIONAL and OUT in op.variants:
        keywords.append("out=None")
    keywords += (f"{alias}=None" for alias in renamed)
    return [*positional, "*", *keywords] if keywords else positional


def annotations(op: Op, variant: int) -> dict[str, str]:
    """In the names of types.py."""
    found = dict.fromkeys(aliases(op), "Scalars | None")
    for f, field in enumerate(op.fields):
        if field.kind == OPTION:
            found[field.name] = _OPTION_TYPES.get(field.name, "bool")
        elif variant == IN_PLACE and f == op.written:
            found[field.name] = "Written"
        elif f < op.operands and (op.kind != ELEMENTWISE or (f == 0 and op.name != "pow")):
            found[field.name] = "Tensors"
        else:
            found[field.name] = "Scalars | None" if field.is_optional else "Scalars"
    if variant == IN_PLACE:
        return found | {"return": "Written"}
    if op.family == "Total":
        return found | {"return": "Tensor"}
    out = "tuple[Tensors, Tensors] | None" if op.name == "frexp" else "Tensors | None"
    return found | {"out": out, "return": "Results | Tensor" if op.kind == REDUCTION else "Results"}


def accuracy_text(accuracy: Accuracy) -> str:
    kind, ulps, floor = accuracy
    if kind == SUMMED:
        return "1e-6 of the sum of magnitudes"
    if kind == ULP_OF_TERMS:
        return f"{ulps:g} ULP of the largest term"
    if ulps <= 0.5:
        return "correctly rounded" if ulps else "exact"
    return f"{ulps:g} ULP of max(result, {floor:g})" if floor else f"{ulps:g} ULP"


def docstring(op: Op, variant: int) -> str:
    if op.family == "Total":
        return f"{op.summary}.\n\nReturns one 0-d tensor, in float32 for narrower floats."
    if variant == IN_PLACE:
        returns = (
            "Writes the result to each tensor of `self`, in one parallel pass, and returns it."
        )
    else:
        returns = "Returns a result for each entry: a tuple for a list, else the same containers."
    accuracy = "" if op.kind == COMPOSED else f"\nAccuracy: {accuracy_text(op.accuracy)}."
    return f"{op.summary}.\n\n{returns}{accuracy}"
