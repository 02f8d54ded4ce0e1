"""Writes the type stub and the op reference. tests/test_docs.py checks them."""

import inspect
from pathlib import Path

from stubs import stub

import torch_foreach as fe
from torch_foreach._core.table import BOOLS, COMPOSED, FLOATS, FUNCTIONAL, INTEGERS, PUBLIC, Op
from torch_foreach._ops.describe import accuracy_text, aliases, parameters

ROOT = Path(__file__).resolve().parent.parent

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
[The list API](api.md) has the rules that all ops share, and `help(fe.op)` explains each argument.

The functions of the last four families take `out=` too, except for the `_like` and in-place ones.

"Takes" is the kind of dtype that the operands may promote to: **f**loat, **i**nteger or **b**ool.
"Accuracy" is the bound in float32 and float64; [Numerics](numerics.md) explains it.
"""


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
    """For a function written by hand: its signature, and the prose of its docstring."""
    full = inspect.signature(getattr(fe, name))
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "out"]
    summary = inspect.getdoc(getattr(fe, name)).partition("Args:")[0]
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
