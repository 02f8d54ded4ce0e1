"""`Call`: a graph and its arguments, in the forms that the engine takes."""

import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .graph import Graph, load, per_graph
from .native import native
from .private_torch import as_number, in_forward_mode, in_func_transform
from .program import Program, program_from

Outputs = list[Sequence[Tensor]]  # for each output of a graph, its entries; or its gathered tensor


class Form(enum.Enum):
    """The values spell the `forms` argument of `torch.ops.foreach.fused`."""

    LIST = "L"  # a tensor for each entry
    NUMBER = "N"  # a Python number for all entries
    NUMBERS = "M"  # one for each entry
    TENSOR = "T"  # 0-d for all entries, or 1-D with a value for each
    HELD = "W"  # as TENSOR, but it stands for Python numbers, as it must while they are traced

    __hash__ = object.__hash__  # Enum's own is Python


LIST, NUMBER, NUMBERS, TENSOR, HELD = Form
SEQUENCES, NUMERIC, TENSORS = (LIST, NUMBERS), (NUMBER, NUMBERS), (TENSOR, HELD)
Forms = tuple[Form, ...]


def form_of(value: Any) -> Form:
    if isinstance(value, (list, tuple)):
        return LIST if not value or isinstance(value[0], Tensor) else NUMBERS
    return TENSOR if isinstance(value, Tensor) else NUMBER


def spelled(forms: Iterable[Form]) -> str:
    return "".join([form.value for form in forms])


@per_graph
def tensor_arguments(graph: Graph, forms: Forms) -> tuple[list[int], list[int], list[int]]:
    """Of those that matter: the lists that are swept, lists of scalars, and single tensors."""
    lists = [a for a in graph.used if forms[a] is LIST]
    scalars = [a for a in lists if graph.role(a) == "scalar"]
    singles = [a for a in graph.used if forms[a] in TENSORS]
    return [a for a in lists if a not in scalars], scalars, singles


class Call(NamedTuple):
    """It holds its graph as text, so that Dynamo can follow it."""

    text: str
    forms: Forms
    values: list[Any]
    entries: Sequence[int]  # their positions in the caller's lists
    aliased: frozenset[int] = frozenset()  # those whose own tensors share written memory

    @staticmethod
    def of(text: str, values: Sequence[Any], forms: Forms = ()) -> "Call":
        forms = forms or tuple([form_of(value) for value in values])
        count = len(values[forms.index(LIST)]) if LIST in forms else 0
        return Call(text, forms, list(values), range(count))

    @property
    def graph(self) -> Graph:
        return load(self.text)

    def lists(self, scalars: bool | None = None) -> list[int]:
        """The arguments that matter and are lists: of scalars, of other tensors, or either."""
        swept, others, _ = tensor_arguments(self.graph, self.forms)
        return sorted(swept + others) if scalars is None else [*(others if scalars else swept)]

    def arguments(self, position: int) -> list[Any]:
        """Those of one entry."""

        def pick(form: Form, value: Any) -> Any:
            varies = form in SEQUENCES or (form in TENSORS and value.dim() == 1)
            item = value[position] if varies else value
            return item if form in (LIST, TENSOR) else as_number(item)

        return [pick(form, value) for form, value in zip(self.forms, self.values, strict=True)]

    def is_tracked(self) -> bool:
        """Whether autograd or a transform sees it."""
        if not is_dynamo_compiling() and (in_func_transform() or in_forward_mode()):
            return True
        if not torch.is_grad_enabled():
            return False
        pairs = zip(self.forms, self.values, strict=True)
        columns = (v if form is LIST else [v] for form, v in pairs if form not in NUMERIC)
        return any([x.requires_grad for xs in columns for x in xs])

    def program(self) -> Program | None:
        """That of the first entry, unless a dtype has no kernels."""
        call = self.part([0]) if self.entries else self
        values = call.arguments(0) if self.entries else call.values
        pairs = zip(call.forms, call.values, values, strict=True)
        given = [own if form is HELD else value for form, value, own in pairs]
        return program_from(self.graph, native.program(self.graph.handle, *given))

    def part(self, positions: Sequence[int]) -> "Call":
        """The entries at these positions, which must ascend."""
        if len(positions) == len(self.entries):
            return self

        def part(form: Form, value: Any) -> Any:
            if form in SEQUENCES:
                return [value[position] for position in positions]
            if form in TENSORS and value.dim() == 1:
                return torch.stack([value[position] for position in positions])
            return value

        values = [part(form, value) for form, value in zip(self.forms, self.values, strict=True)]
        entries = [self.entries[position] for position in positions]
        return Call(self.text, self.forms, values, entries, self.aliased)

    def with_graph(self, graph: Graph, *more: Any) -> "Call":
        """A call of another graph, which takes these further arguments."""
        forms = (*self.forms, *map(form_of, more))
        return Call(graph.text, forms, [*self.values, *more], self.entries, self.aliased)

    def with_scalars(self, change: Any) -> "Call":
        """With a function applied to each scalar that is a tensor and is only read."""
        graph, values = self.graph, list(self.values)
        for a, form in enumerate(self.forms):
            if form in TENSORS:
                values[a] = change(values[a])
            elif form is LIST and graph.role(a) == "scalar" and a not in graph.writes:
                values[a] = list(map(change, values[a]))
        return self._replace(values=values)

    def with_scalars_read(self) -> "Call":
        """With copies of its scalars, so that no write can change them during the call."""
        graph = self.graph
        _, lists, singles = tensor_arguments(graph, self.forms)
        if not graph.writes or not (singles or set(lists) - graph.writes.keys()):
            return self
        return self.with_scalars(functools.cache(torch.clone))


def interleaved(parts: Iterable[tuple[Sequence[int], Outputs]]) -> Outputs:
    """The outputs of several parts of a call, in the order of these entries of each."""
    parts = list(parts)
    if len(parts) == 1:
        return parts[0][1]
    rows = {e: row for entries, outputs in parts for e, *row in zip(entries, *outputs, strict=True)}
    return list(zip(*(rows[entry] for entry in sorted(rows)), strict=True))
