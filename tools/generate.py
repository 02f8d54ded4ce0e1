"""Writes the type stubs and the op reference from the op table. tests/test_docs.py checks them."""

import inspect
from pathlib import Path

import torch_foreach as fe
from torch_foreach._core.table import (
    BOOLS,
    COMPOSED,
    FLOATS,
    FUNCTIONAL,
    IN_PLACE,
    INTEGERS,
    OPERAND,
    OUT,
    PARAMETER,
    PUBLIC,
    REDUCTION,
    Op,
)
from torch_foreach._ops.describe import accuracy_text, aliases, function_name, parameters

ROOT = Path(__file__).resolve().parent.parent

STUB_HEAD = """\
# Generated from csrc/ops/table.def by tools/generate.py.
# mypy: disable-error-code="overload-overlap"
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, overload

import torch
from torch import Tensor

{imports}

__version__: str

_K = TypeVar("_K")
_S = TypeVar("_S", bound=Iterable[Any])
_List: TypeAlias = Iterable[Tensor]
_Number: TypeAlias = bool | int | float | complex
_Scalar: TypeAlias = _Number | Tensor | Iterable[_Number | Tensor] | Mapping[Any, _Number | Tensor]
_Lists: TypeAlias = Iterable[Tensor] | Mapping[Any, Tensor]
_Tuple: TypeAlias = tuple[Tensor, ...]
"""

OPTION_TYPES = {
    "rounding_mode": 'Literal["floor", "trunc"] | None',
    "approximate": 'Literal["none", "tanh", "sigmoid"]',
    "dim": "int | Sequence[int] | None",
    "dtype": "torch.dtype | None",
    "memory_format": "torch.memory_format | None",
}

FAMILIES = {"Entry": "Each entry reduced", "Total": "Whole list reduced"}

WRITTEN_BY_HAND = {
    "Creation": "zeros ones full eye empty_like zeros_like ones_like full_like",
    "Movement": "cast flatten unflatten flip pad take",
    "Random": "uniform_ normal_ dropout dropout_",
    "Rows": "softmax rms_norm mm",
}

REFERENCE_HEAD = """\
# Op reference

<!-- Generated from csrc/ops/table.def by tools/generate.py. -->

Every elementwise op has three forms: `op(...)` returns a tuple, `op_(...)` writes to `self`, and
`op(..., out=list)` writes to `out`. An operand after the first is a list or a scalar.
[The list API](api.md) has the rules that all ops share.

The functions of the last four families take `out=` too, except for the `_like` and in-place ones.

"Takes" is the kind of dtype that the operands may promote to: **f**loat, **i**nteger or **b**ool.
"Accuracy" is the bound in float32 and float64; [Numerics](numerics.md) explains it.
"""


def signature(op: Op, variant: int, first: str, returns: str, stack: bool = False) -> str:
    fields = {field.name: field for field in op.fields}
    items = []
    for item in parameters(op, variant):
        name, _, default = item.partition("=")
        field = fields.get(name)
        if name == "*":
            items.append(name)
            continue
        if name == op.fields[op.written if variant == IN_PLACE else 0].name:
            annotation = first
        elif name == "stack":
            annotation, default = ("Literal[True]", "") if stack else ("Literal[False]", default)
        elif name == "out":
            annotation = "tuple[_Lists, _Lists]" if op.name == "frexp" else "_Lists"
        elif name in aliases(op) or (field and field.kind in (OPERAND, PARAMETER)):
            annotation = "_Scalar"
        else:
            annotation = OPTION_TYPES.get(name, "bool")
        if default == "None" and not annotation.endswith("None"):
            annotation += " | None"
        items.append(f"{name}: {annotation}" + (f" = {default}" if default else ""))
    return f"def {function_name(op, variant)}({', '.join(items)}) -> {returns}: ..."


def signatures(op: Op, variant: int) -> list[str]:
    if variant == IN_PLACE:
        return [signature(op, variant, "_S", "_S")]
    if op.family == "Total":
        return [signature(op, variant, "_Lists", "Tensor")]
    item = "torch.return_types.frexp" if op.name == "frexp" else "Tensor"
    forms = [
        signature(op, variant, "Mapping[_K, Tensor]", f"dict[_K, {item}]"),
        signature(op, variant, "_Scalar" if op.name == "pow" else "_List", f"tuple[{item}, ...]"),
    ]
    if op.kind == REDUCTION:
        forms.append(signature(op, variant, "_Lists", "Tensor", stack=True))
    return ["@overload\n" + form.replace("tuple[Tensor, ...]", "_Tuple") for form in forms]


def stub() -> str:
    generated = {function_name(op, v) for op in PUBLIC for v in (FUNCTIONAL, IN_PLACE)}
    homes = {"optim": "", "cuda": "", "EMA": "optim._ema", "FuseError": "_tracing.symbol"}
    imports = sorted(
        f"from .{homes[name] if name in homes else getattr(fe, name).__module__.partition('.')[2]} "
        f"import {name} as {name}"
        for name in fe.__all__
        if name not in generated
    )
    lines = [s for op in PUBLIC for v in op.variants if v != OUT for s in signatures(op, v)]
    return STUB_HEAD.format(imports="\n".join(imports)) + "\n" + "\n".join(lines) + "\n"


def table_row(op: Op) -> str:
    items = [
        item.removesuffix("=None")
        if item[:-5] in aliases(op).values() and op.name != "clamp"
        else item
        for item in parameters(op, FUNCTIONAL)
        if item.partition("=")[0] not in ("out", *aliases(op))
    ]
    call = f"{op.name}({', '.join(items).removesuffix(', *')})"
    kinds = " ".join(
        k for k, bit in zip("fib", (FLOATS, INTEGERS, BOOLS), strict=True) if op.domain & bit
    )
    columns = ("", "") if op.kind == COMPOSED else (kinds, accuracy_text(op.accuracy))
    summary = op.summary.replace("|", "\\|").replace("*", "\\*")
    return f"| `{call}` | {summary} | {' | '.join(columns)} |"


def function_row(name: str) -> str:
    """For a function written by hand: its signature, and its docstring up to any example."""
    full = inspect.signature(getattr(fe, name))
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "out"]
    summary = inspect.getdoc(getattr(fe, name)).partition(">>>")[0]
    return f"| `{name}{inspect.Signature(bare)}` | {' '.join(summary.split())} | | |"


def reference() -> str:
    rows: dict[str, list[str]] = {}
    for op in PUBLIC:
        rows.setdefault(FAMILIES.get(op.family, op.family), []).append(table_row(op))
    for family, names in WRITTEN_BY_HAND.items():
        rows.setdefault(family, []).extend(map(function_row, names.split()))
    lines = [REFERENCE_HEAD]
    for family, table in rows.items():
        lines += [
            f"## {family}",
            "",
            "| Op | Result | Takes | Accuracy |",
            "|---|---|---|---|",
            *table,
            "",
        ]
    return "\n".join(lines)


FILES = {ROOT / "torch_foreach" / "__init__.pyi": stub, ROOT / "docs" / "ops.md": reference}

if __name__ == "__main__":
    for path, content in FILES.items():
        path.write_text(content())
