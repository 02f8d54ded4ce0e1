"""A batch on its way through a program, and its scalars, each computed for all entries at once."""

from typing import Any

import torch
from torch import Tensor

from ..._core.call import HELD, Call
from ..._core.program import Value
from ..._core.table import OPS
from ..._eager import reference
from ..backend import Batch


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies from the host without waiting, which a copy from pageable memory would do."""
    if tensor.dim() == 0:
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def as_numbers(value: Tensor) -> Any:
    """A number if the value is the same for all entries, and else a list of them."""
    numbers = value.tolist()
    if value.dim() == 0:
        return numbers
    first = numbers[0]
    is_shared = numbers.count(first) == len(numbers) and (first != 0 or len(numbers) == 1)
    return first if is_shared else numbers  # zeros may differ in sign


class Scalars(dict[int, Tensor]):
    """By value, computed when asked for: 0-d if all entries share one, and otherwise 1-D.

    One stays on the host unless it comes from the device. Each pass adds its reductions.
    """

    def __init__(self, call: Call, batch: Batch) -> None:
        assert batch.program is not None
        call = call.part(batch.entries)
        pairs = zip(call.forms, call.values, strict=True)
        self.arguments = [value.tolist() if form is HELD else value for form, value in pairs]
        self.program, self.layout = batch.program, batch.layout
        self.leads: list[Tensor] = call.values[
            call.lists(scalars=False)[0]
        ]  # of the entries' shapes
        self.device = self.leads[0].device

    def on_device(self, index: int) -> Tensor:
        return self[index] if self[index].is_cuda else upload(self[index], self.device)

    def __missing__(self, index: int) -> Tensor:
        value = self.program.values[index]
        result = self[index] = self._compute(value).to(value.dtype)
        return result

    def _compute(self, value: Value) -> Tensor:
        if not value.inputs:
            given = self.arguments[value.literal] if value.op == "argument" else value.literal
            if isinstance(given, list) and isinstance(given[0], Tensor):
                given = torch.stack(given)
            if not isinstance(given, Tensor):
                return torch.tensor(given, dtype=value.dtype, device="cpu")
            return given.to(self.device) if given.is_cuda else given
        if value.op == "convert":
            return self[value.inputs[0]]
        count, is_there = OPS[value.op].operands, any(self[i].is_cuda for i in value.inputs)
        fetch = self.on_device if is_there else self.__getitem__
        operands, parameters = [fetch(i) for i in value.inputs[:count]], []
        for i in value.inputs[count:]:
            varies = self[i].dim() or self[i].is_cuda
            parameters.append(fetch(i) if varies else self[i].item())
        if value.op in reference.SCALED_OPERAND or not any(map(torch.is_tensor, parameters)):
            return reference.elementwise(value.op, *operands, *parameters)
        rows = zip(*(fetch(i).expand(len(self.leads)) for i in value.inputs), strict=True)
        return torch.stack([reference.elementwise(value.op, *row) for row in rows])
