"""How a row of the op table looks to a user: its name, parameters and docstring."""

from .._core.table import COMPOSED, FUNCTIONAL, IN_PLACE, OUT, SUMMED, ULP_OF_TERMS, Accuracy, Op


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
        returns = "Returns a tuple with the result for each entry, or fills and returns `out`."
    accuracy = "" if op.kind == COMPOSED else f" Accuracy: {accuracy_text(op.accuracy)}."
    return f"{op.summary}.\n\n{returns}{accuracy}"
