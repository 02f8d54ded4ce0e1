"""The steps that have one value for each entry, computed for a whole batch at once."""

from typing import Any

import torch
from torch import Tensor

from .. import _reference
from .._table import OPS
from .batches import Batch
from .dtypes import Place
from .program import Step


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies from the host without waiting, which a copy from pageable memory would do."""
    if tensor.dim() == 0:
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def as_numbers(value: Tensor) -> Any:
    """A number if the host's value is the same for all entries, and else a list of them."""
    numbers = value.tolist()
    if value.dim() == 0:
        return numbers
    first = numbers[0]
    is_shared = numbers.count(first) == len(numbers) and (first != 0 or len(numbers) == 1)
    return first if is_shared else numbers  # zeros may differ in sign


class Scalars(dict[int, Tensor]):
    """Values by step, computed when asked for: 0-d if all entries share one, and otherwise 1-D.

    Each pass adds the results of its reductions.
    """

    def __init__(self, steps: list[Step], batch: Batch) -> None:
        self.steps, self.batch = steps, batch

    def on_device(self, index: int) -> Tensor:
        is_there = self.steps[index].place == Place.DEVICE
        return self[index] if is_there else upload(self[index], self.batch.device)

    def __missing__(self, index: int) -> Tensor:
        value = self[index] = self._compute(self.steps[index])
        return value

    def _compute(self, step: Step) -> Tensor:
        if step.op == "constant":
            return torch.tensor(step.literal, dtype=step.dtype, device="cpu")
        if step.op == "argument":
            return self._read(step, self.batch.values[step.literal])
        if step.op == "cast":
            return self[step.inputs[0]].to(step.dtype)
        count = OPS[step.op].operands
        fetch = self.on_device if step.place == Place.DEVICE else self.__getitem__
        parameters = [self.steps[i].literal for i in step.inputs[count:]]
        return _reference.elementwise(step.op, *map(fetch, step.inputs[:count]), *parameters)

    def _read(self, step: Step, value: Any) -> Tensor:
        if isinstance(value, list) and isinstance(value[0], Tensor):
            value = torch.stack(value)
        if not isinstance(value, Tensor):
            return torch.tensor(value, dtype=step.dtype, device="cpu")
        return value.to(self.batch.device) if step.place == Place.DEVICE else value
