"""Runs a pass as a chain of PyTorch's list ops, and entry by entry where it has none."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.program import Pass, Value
from ..._core.table import OPS
from ..._eager import packing, reference
from ..backend import Layout
from . import list_ops
from .scalars import Scalars, as_numbers

# Every link is a temporary as large as its inputs, so a long list goes through in slices.
SLICE_ELEMENTS = 1 << 25

# PyTorch lacks these, and its ops would put them together with a rounding too many.
_IN_FLOAT64 = ("fma", "cbrt")
_ACCUMULATING = ("sum", "mean", "prod", "var", "powsum", "dot")


def run(sweep: Pass, scalars: Scalars) -> dict[int, list[Tensor]]:
    """Writes, leaves the reductions in `scalars`, and returns the outputs by position."""
    outputs: dict[int, list[Tensor]] = {}
    reduced: dict[int, list[Tensor]] = {index: [] for index in sweep.reductions}
    for part in _slices(scalars.leads):
        chain = _Chain(sweep, scalars, part)
        for index, results in reduced.items():
            results += chain.reduce(sweep.values[index])
        for position, tensors in chain.store().items():
            outputs.setdefault(position, []).extend(tensors)
    for index, results in reduced.items():
        scalars[index] = torch.stack(results).to(sweep.values[index].dtype)
    return outputs


def norms(tensors: Sequence[Tensor], order: float) -> Sequence[Tensor]:
    """In float64, and without overflow or underflow on the way."""
    if order in (0, 1, math.inf, -math.inf) or (order == 2 and tensors[0].dtype != torch.float64):
        return list_ops.norms(tensors, order)

    def rescaled(x: Tensor) -> Tensor:
        if x.numel() == 0:
            return torch.linalg.vector_norm(x, order)
        scale = torch.linalg.vector_norm(x, math.copysign(math.inf, order))
        scale = torch.where(scale.isfinite() & (scale > 0), scale, 1)
        return torch.linalg.vector_norm(x / scale, order) * scale

    return [rescaled(x.double()) for x in tensors]


def _slices(tensors: list[Tensor]) -> Iterator[slice]:
    start = elements = 0
    for position, x in enumerate(tensors):
        if elements and elements + x.numel() > SLICE_ELEMENTS:
            yield slice(start, position)
            start, elements = position, 0
        elements += x.numel()
    yield slice(start, len(tensors))


class _Chain:
    """The elementwise values of a pass, for a slice of the batch."""

    def __init__(self, sweep: Pass, scalars: Scalars, part: slice) -> None:
        self.sweep, self.scalars, self.part = sweep, scalars, part
        self.values, self.leads = sweep.values, scalars.leads[part]
        written = [sink.position for sink in sweep.sinks if not sink.is_output]
        self.targets = {a: scalars.arguments[a][part] for a in written}
        self.lists: dict[int, Sequence[Tensor]] = {}

        last_use = {i: n for n in sweep.elements + sweep.reductions for i in self.values[n].inputs}
        # The copy into a destination converts, so a conversion for that alone is left out.
        outputs = {sink.value for sink in sweep.sinks if sink.is_output}
        self.skipped = {
            v: self.values[v].inputs[0]
            for v, *_ in sweep.sinks
            if self.values[v].op == "convert" and v not in last_use and v not in outputs
        }
        kept = {self.skipped.get(sink.value, sink.value) for sink in sweep.sinks}
        kept.update(i for index in sweep.reductions for i in self.values[index].inputs)
        for index in sweep.elements:
            value = self.values[index]
            if value.op == "argument":
                given = scalars.arguments[value.literal][part]
                self.lists[index] = self.targets.get(value.literal, given)
            elif index not in self.skipped:
                spent = [i for i in value.inputs if last_use[i] == index and i not in kept]
                first = self.values[value.inputs[0]]
                is_ours = first.op != "argument" or first.literal in self.targets
                in_place = value.inputs[0] in spent and is_ours
                self.lists[index] = self.compute(
                    value, in_place and scalars.layout is not Layout.BROADCAST
                )
                for i in spent:
                    self.lists.pop(i, None)

    def compute(self, value: Value, in_place: bool) -> Sequence[Tensor]:
        op, inputs = value.op, [self.given(i) for i in value.inputs]
        if op == "convert":
            return list_ops.converted(inputs[0], value.dtype)
        if op == "spread":
            pairs = zip(self.leads, self.each(inputs[0]), strict=True)
            return [torch.empty_like(x, dtype=value.dtype).fill_(number) for x, number in pairs]
        if op == "view":  # a copy, as the next link may work in place
            return [x.view(value.dtype).clone() for x in inputs[0]]
        if op == "unpack":
            return [packing.unpack(x, y.shape) for x, y in zip(inputs[0], self.leads, strict=True)]
        if op == "pack":
            rows = zip(inputs[0], self.each(inputs[1]), self.targets[value.literal], strict=True)
            return [packing.pack(*row) for row in rows]
        if OPS[op].draws:
            likes = self.leads if op == "noise" else torch.empty(0, dtype=value.dtype)
            rows = zip(*map(self.each, (*inputs, likes)), strict=True)
            return [reference.elementwise(op, *row) for row in rows]
        if self.values[value.inputs[0]].is_swept:
            results = list_ops.apply(op, inputs, in_place)
            k = reference.SCALED_OPERAND.get(op)
            if results is None and k and self.values[value.inputs[k]].is_swept:
                # The list op takes fewer forms of its parameter than `mul` does.
                inputs[k] = list_ops.apply("mul", [inputs[k], inputs[-1]], False)
                results = list_ops.apply(op, [*inputs[:-1], 1], in_place)
            if results is not None:
                return results

        count = OPS[op].operands
        columns = [self.tensors(i) for i in value.inputs[:count]]
        if op in _IN_FLOAT64 and value.dtype == torch.float32:
            columns = [[x.double() for x in column] for column in columns]
        columns += [self.each(self.given(i)) for i in value.inputs[count:]]
        rows = zip(*columns, strict=True)
        return [reference.elementwise(op, *row).to(value.dtype) for row in rows]

    def reduce(self, value: Value) -> Sequence[Tensor]:
        count, results = OPS[value.op].operands, []
        inputs = [self.lists[i] for i in value.inputs[:count]]
        inputs += [as_numbers(self.sliced(self.scalars[i])) for i in value.inputs[count:]]
        if value.op == "norm" and not isinstance(inputs[1], list):
            return norms(*inputs)  # type: ignore[arg-type]
        for row in zip(*map(self.each, inputs), strict=True):
            if value.op in _ACCUMULATING and value.dtype.is_floating_point:
                row = (*(x.double() for x in row[:count]), *row[count:])
            if value.op == "norm":
                results.append(norms(row[:1], row[1])[0])
            else:
                results.append(reference.reduction(value.op, *row, dims=None, keepdim=False))
        return results

    def store(self) -> dict[int, Sequence[Tensor]]:
        """Everything is read before anything is written, and each output has its own storage."""
        taken = [self.lists[i] for i in self.lists if self.values[i].op == "argument"]
        outputs, writes = {}, []
        for index, dtype, is_output, position in self.sweep.sinks:
            tensors = self.lists[self.skipped.get(index, index)]
            if is_output:
                if any(tensors is other for other in (*taken, *self.targets.values())):
                    tensors = list_ops.converted(tensors, dtype)
                taken.append(tensors)
                outputs[position] = tensors
            elif tensors is not self.targets[position]:
                if any(tensors is other for other in self.targets.values()):
                    tensors = list_ops.converted(tensors, dtype)
                writes.append((self.targets[position], tensors))
        for targets, tensors in writes:
            list_ops.copy(targets, tensors)
        return outputs

    def given(self, index: int) -> Any:
        """A value in the form that suits a list op best."""
        if self.values[index].is_swept:
            return self.lists[index]
        scalar = self.sliced(self.scalars[index])
        if not scalar.is_cuda:
            return as_numbers(scalar)
        return scalar.unbind() if scalar.dim() else scalar

    def tensors(self, index: int) -> Sequence[Tensor]:
        """A value as a tensor on the device for each entry."""
        if self.values[index].is_swept:
            return self.lists[index]
        return self.sliced(self.scalars.on_device(index)).expand(len(self.leads)).unbind()

    def sliced(self, scalar: Tensor) -> Tensor:
        return scalar[self.part] if scalar.dim() else scalar

    def each(self, value: Any) -> Sequence[Any]:
        return value if isinstance(value, (list, tuple)) else [value] * len(self.leads)
