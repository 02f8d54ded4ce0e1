"""The op table of csrc/ops/table.def, as Python data."""

from typing import Any, NamedTuple

from .native import native

# These follow the enums of the same meaning in C++.
FUNCTIONAL, IN_PLACE, OUT = range(3)
OPERAND, PARAMETER, OPTION = range(3)
ELEMENTWISE, REDUCTION, COMPOSED = range(3)
FLOATS, INTEGERS, BOOLS = 1, 2, 4
ULP, ULP_OF_TERMS, SUMMED = range(3)


class Field(NamedTuple):
    name: str
    default: str  # as Python source; empty if there is none
    kind: int
    keyword_only: bool

    @property
    def is_optional(self) -> bool:
        return self.default == "None" or self.name == "nan"


class Overload(NamedTuple):
    variant: int
    name: str
    forms: str  # a letter for each operand and parameter; see `Form`
    names: list[str]


class Accuracy(NamedTuple):
    kind: int
    ulps: float
    floor: float


class Op(NamedTuple):
    row: int
    name: str
    family: str
    summary: str
    kind: int
    domain: int
    draws: bool  # it is random: its last operand is not read, and the one before is its key
    accuracy: Accuracy
    fields: tuple[Field, ...]
    overloads: tuple[Overload, ...]
    operands: int
    inputs: int  # operands and parameters

    @property
    def variants(self) -> list[int]:
        return sorted({overload.variant for overload in self.overloads})

    @property
    def written(self) -> int:
        """The operand that the in-place variant writes."""
        return [field.name for field in self.fields].index("self")


def _op(row: int, columns: Any) -> Op:
    *plain, accuracy, raw_fields, overloads = columns
    fields = tuple(map(Field._make, raw_fields))
    kinds = [field.kind for field in fields]
    counts = kinds.count(OPERAND), len(kinds) - kinds.count(OPTION)
    parsed = Accuracy(*accuracy), fields, tuple(map(Overload._make, overloads))
    return Op._make((row, *plain, *parsed, *counts))


ROWS = tuple(_op(row, columns) for row, columns in enumerate(native.table()))
OPS = {op.name: op for op in ROWS}
PUBLIC = tuple(op for op in ROWS if op.overloads)
