"""The list API: a function for each public row of the op table, and one for its in-place form."""

import linecache
from collections.abc import Callable, Sequence
from typing import Any, Literal  # noqa: F401

import torch
from torch import Tensor  # noqa: F401

from .._core.arguments import lasting, normalise, rebuilt, with_keys
from .._core.call import TENSOR, Outputs, spelled
from .._core.native import native
from .._core.private_torch import constant_when_compiled
from .._core.route import as_outputs, fixed, run_registered, traceable
from .._core.table import FUNCTIONAL, IN_PLACE, OUT, PUBLIC, ROWS, Op
from .describe import aliases, annotations, docstring, function_name, parameters
from .glossary import explained
from .types import Results, Scalars, Tensors, Written  # noqa: F401 (the annotations name them)

# Real functions, with real signatures, bind arguments faster than any wrapper, and Dynamo traces
# them. The first branch is the whole of a usual call.
_TEMPLATE = """
def {name}({parameters}):
{prologue}    if not torch.compiler.is_dynamo_compiling():
        result = native.call({row}, {variant}, {values})
        if result is not NotImplemented:
            return {result}
    return _indirect({row}, {variant}, {values})
"""


def _source(op: Op, variant: int) -> str:
    values = ", ".join(field.name for field in op.fields)
    lines = [
        f"if {alias} is not None: {name} = _renamed({op.row}, {alias!r}, {alias}, {name!r}, {name})"
        for alias, name in aliases(op).items()
    ]
    if variant == FUNCTIONAL and OUT in op.variants:
        lines.append(f"if out is not None: return _into({op.row}, out, {values})")
    plain = "tuple(map(torch.return_types.frexp, zip(*result)))" if op.name == "frexp" else "result"
    return _TEMPLATE.format(
        name=function_name(op, variant),
        parameters=", ".join(parameters(op, variant)),
        prologue="".join(f"    {line}\n" for line in lines),
        row=op.row,
        variant=variant,
        values=values,
        result="self" if variant == IN_PLACE else plain,
    )


def _renamed(row: int, alias: str, value: Any, name: str, own: Any) -> Any:
    """The value of a field that was given under another keyword. Only `value` has a default, 1."""
    if own is not None and not (name == "value" and type(own) is int and own == 1):
        raise TypeError(f"foreach.{ROWS[row].name}: got both {name} and {alias}, its other name")
    return value


def _into(row: int, out: Any, *values: Any) -> Any:
    outs = tuple(out) if ROWS[row].name == "frexp" else (out,)
    if not torch.compiler.is_dynamo_compiling() and native.call(row, OUT, *values, *outs) is None:
        return out
    return _indirect(row, OUT, *values, *outs)


def _indirect(row: int, variant: int, *values: Any) -> Any:
    """A call with containers to unpack, or that a tracer or a mode must see."""
    op = ROWS[row]
    options, outs = values[op.inputs : len(op.fields)], values[len(op.fields) :]
    absent = [values[f] is None and op.fields[f].is_optional for f in range(op.inputs)]
    given = [0 if absent[f] else values[f] for f in range(op.inputs)] + list(outs)
    written = [op.written] if variant == IN_PLACE else range(op.inputs, len(given))
    for f in written:
        given[f] = lasting(given[f])
    structure, arguments = normalise(
        function_name(op, variant),
        [field.name for field in op.fields[: op.inputs]] + ["out"] * len(outs),
        [op.operands <= f < op.inputs for f in range(len(given))],
        given,
        whole=[field.name for field in op.fields[: op.operands] if field.is_optional],
    )
    outputs = with_keys(structure, _run, op, variant, arguments, absent, options)

    if variant != FUNCTIONAL:
        return given[written[0]] if len(written) == 1 else tuple([given[f] for f in written])
    if op.family == "Total" or (op.fields[-1].name == "stack" and options[-1]):
        return outputs[0][0]
    if op.name == "frexp":
        return rebuilt(structure, tuple(map(torch.return_types.frexp, zip(*outputs, strict=True))))
    return rebuilt(structure, tuple(outputs[0]))


def _run(
    op: Op, variant: int, arguments: list[Any], absent: list[bool], options: Sequence[Any]
) -> Outputs:
    if not torch.compiler.is_dynamo_compiling():
        inputs = [None if absent[f] else arguments[f] for f in range(op.inputs)]
        result = native.call(op.row, variant, *inputs, *options, *arguments[op.inputs :])
        if result is not NotImplemented:
            return as_outputs(result, 2 if op.name == "frexp" else 1)
    return _registered(op, variant, arguments, absent, options)


@constant_when_compiled
def _text(row: int, variant: int, absent: int, *options: Any) -> str:
    return native.text(row, variant, absent, *options)


@constant_when_compiled
def _overload(row: int, variant: int, forms: str) -> str:
    matches = (o.name for o in ROWS[row].overloads if o.variant == variant and o.forms == forms)
    return next((name or "default" for name in matches), "")


def _registered(
    op: Op, variant: int, arguments: list[Any], absent: list[bool], options: Sequence[Any]
) -> Outputs:
    """Calls the op's own overload for these forms if it has one, and `fused` if not."""
    options = [fixed(option) for option in options]
    text = _text(op.row, variant, sum([1 << f for f in range(op.inputs) if absent[f]]), *options)
    call = traceable(text, arguments)
    arguments, name = call.values, _overload(op.row, variant, spelled(call.forms[: op.inputs]))
    # The compiler warns of any op that writes and has an argument named `self`.
    would_warn = variant != FUNCTIONAL and torch.compiler.is_dynamo_compiling()
    if not name or would_warn or TENSOR in call.forms[op.inputs :]:
        return run_registered(call)

    fields = [None if absent[f] else arguments[f] for f in range(op.inputs)] + list(options)
    positional = [v for field, v in zip(op.fields, fields, strict=True) if not field.keyword_only]
    keywords = {f.name: v for f, v in zip(op.fields, fields, strict=True) if f.keyword_only}
    keywords.update(zip(("out", "exponents"), arguments[op.inputs :], strict=False))
    packet = getattr(torch.ops.foreach, function_name(op, variant))
    result = getattr(packet, name)(*positional, **keywords)
    return as_outputs(result, 2 if op.name == "frexp" else 1)


def _define() -> dict[str, Callable[..., Any]]:
    wanted = [(op, variant) for op in PUBLIC for variant in op.variants if variant != OUT]
    source, filename = "".join(_source(*pair) for pair in wanted), "<torch_foreach list API>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    # The functions share this module's globals, where Dynamo can find them, but not its names:
    # many would hide a builtin.
    functions: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), globals(), functions)
    for op, variant in wanted:
        function = functions[function_name(op, variant)]
        function.__doc__, function.__module__ = docstring(op, variant), "torch_foreach"
        function.__annotations__ = annotations(op, variant)
        explained(function, aliases(op))
    return functions


FUNCTIONS = _define()
