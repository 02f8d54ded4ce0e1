"""Runs a pass as a chain of PyTorch's list ops, and entry by entry where it has none."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _reference
from .._table import OPS
from . import list_ops
from .batches import Batch, Layout
from .dtypes import Place
from .program import Pass, Step
from .scalars import Scalars, as_numbers

# Every link is a temporary as large as its inputs, so a long list goes through in slices.
SLICE_ELEMENTS = 1 << 25

# PyTorch lacks these, and its ops would put them together with a rounding too many.
_IN_FLOAT64 = ("fma", "cbrt")
_ACCUMULATING = ("sum", "mean", "prod", "var", "powsum", "dot")


def run(sweep: Pass, batch: Batch, scalars: Scalars) -> list[list[Tensor]]:
    """Writes, leaves the reductions in `scalars`, and returns the outputs."""
    outputs: list[list[Tensor]] = [[] for sink in sweep.sinks if sink.argument is None]
    reduced: dict[int, list[Tensor]] = {index: [] for index in sweep.reductions}
    for part in _slices(batch.leads):
        chain = _Chain(sweep, batch, scalars, part)
        for index, results in reduced.items():
            results += chain.reduce(sweep.steps[index])
        for output, tensors in zip(outputs, chain.store(), strict=True):
            output += tensors
    for index, results in reduced.items():
        scalars[index] = torch.stack(results).to(sweep.steps[index].dtype)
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

    def __init__(self, sweep: Pass, batch: Batch, scalars: Scalars, part: slice) -> None:
        self.sweep, self.scalars, self.part = sweep, scalars, part
        self.steps, self.leads = sweep.steps, batch.leads[part]
        self.targets = {
            sink.argument: batch.values[sink.argument][part]
            for sink in sweep.sinks
            if sink.argument is not None
        }
        self.lists: dict[int, Sequence[Tensor]] = {}

        last_use = {i: n for n in sweep.elements + sweep.reductions for i in self.steps[n].inputs}
        kept = {sink.step for sink in sweep.sinks}
        kept.update(i for index in sweep.reductions for i in self.steps[index].inputs)
        for index in sweep.elements:
            step = self.steps[index]
            if step.op == "argument":
                self.lists[index] = (
                    self.targets.get(step.literal) or batch.values[step.literal][part]
                )
                continue
            spent = [i for i in step.inputs if last_use[i] == index and i not in kept]
            first = self.steps[step.inputs[0]]
            in_place = (
                step.inputs[0] in spent
                and batch.layout != Layout.BROADCAST
                and (first.op != "argument" or first.literal in self.targets)
            )
            self.lists[index] = self.compute(step, in_place)
            for i in spent:
                self.lists.pop(i, None)

    def compute(self, step: Step, in_place: bool) -> Sequence[Tensor]:
        first = step.inputs[0]
        if step.op == "cast":
            return list_ops.converted(self.lists[first], step.dtype)
        if step.op == "spread":
            pairs = zip(self.leads, self.each(self.value(first)), strict=True)
            return [torch.empty_like(x, dtype=step.dtype).fill_(value) for x, value in pairs]
        if step.op == "noise":
            pairs = zip(self.leads, self.each(self.value(first)), strict=True)
            return [_noise(x, int(key)) for x, key in pairs]
        if self.steps[first].place == Place.ELEMENTS:
            results = list_ops.apply(step.op, [self.value(i) for i in step.inputs], in_place)
            if results is not None:
                return results

        count = OPS[step.op].operands
        columns = [self.tensors(i) for i in step.inputs[:count]]
        if step.op in _IN_FLOAT64 and step.dtype == torch.float32:
            columns = [[x.double() for x in column] for column in columns]
        columns += [self.each(self.value(i)) for i in step.inputs[count:]]
        rows = zip(*columns, strict=True)
        return [_reference.elementwise(step.op, *row).to(step.dtype) for row in rows]

    def reduce(self, step: Step) -> Sequence[Tensor]:
        inputs = [self.value(i) for i in step.inputs]
        if step.op == "norm" and not isinstance(inputs[1], list):
            return norms(*inputs)
        count, results = OPS[step.op].operands, []
        for row in zip(*map(self.each, inputs), strict=True):
            operands = row[:count]
            if step.op in _ACCUMULATING and step.dtype.is_floating_point:
                operands = tuple(x.double() for x in operands)
            if step.op == "norm":
                results.append(norms(operands, row[1])[0])
            else:
                inputs = [*operands, *row[count:]]
                results.append(_reference.reduction(step.op, *inputs, dims=None, keepdim=False))
        return results

    def store(self) -> list[Sequence[Tensor]]:
        """Everything is read before anything is written, and each output has its own storage."""
        taken = [self.lists[i] for i in self.lists if self.steps[i].op == "argument"]
        taken += self.targets.values()
        outputs, writes = [], []
        for index, dtype, argument in self.sweep.sinks:
            tensors = self.lists[index]
            if argument is None:
                if self.steps[index].dtype != dtype or any(tensors is other for other in taken):
                    tensors = list_ops.converted(tensors, dtype)
                taken.append(tensors)
                outputs.append(tensors)
            elif tensors is not self.targets[argument]:
                if any(tensors is other for other in self.targets.values()):
                    tensors = list_ops.converted(tensors, dtype)
                writes.append((self.targets[argument], tensors))
        for targets, tensors in writes:
            list_ops.copy(targets, tensors)
        return outputs

    def value(self, index: int) -> Any:
        """A step's value in the form that suits a list op best."""
        if self.steps[index].place == Place.ELEMENTS:
            return self.lists[index]
        value = self.sliced(self.scalars[index])
        if self.steps[index].place == Place.HOST:
            return as_numbers(value)
        return value.unbind() if value.dim() else value

    def tensors(self, index: int) -> Sequence[Tensor]:
        """A step's value as a tensor on the device for each entry."""
        if self.steps[index].place == Place.ELEMENTS:
            return self.lists[index]
        return self.sliced(self.scalars.on_device(index)).expand(len(self.leads)).unbind()

    def sliced(self, scalar: Tensor) -> Tensor:
        return scalar[self.part] if scalar.dim() else scalar

    def each(self, value: Any) -> Sequence[Any]:
        return value if isinstance(value, (list, tuple)) else [value] * len(self.leads)


def _noise(like: Tensor, key: int) -> Tensor:
    # Keys may differ in their high bits alone, and not every generator looks at those.
    generator = torch.Generator(like.device).manual_seed(key * 0x9E3779B97F4A7C15 % (2**61 - 1))
    return torch.empty_like(like, dtype=torch.float32).uniform_(generator=generator)
