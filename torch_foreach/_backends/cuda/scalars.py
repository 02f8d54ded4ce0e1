"""A batch on its way through a program, and its scalars, each computed for all entries at once."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._core.call import Call, tensor_arguments
from ..._core.native import native
from ..._core.program import Value
from ..._core.table import OPS
from ..._eager import reference
from ..backend import Batch
from . import is_on_device


def upload(numbers: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A number or a list of them, sent without the wait that a copy from pageable memory has."""
    if not isinstance(numbers, list):
        return torch.full((), numbers, dtype=dtype, device=device)
    pinned = torch.tensor(numbers, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return pinned.to(device, non_blocking=True)


class Scalars(dict[int, Tensor]):
    """By value, on the device: 0-d if all entries share one, and otherwise 1-D.

    Each is computed when it is asked for, and each pass adds its reductions. Those that need
    nothing from the device are in `known` as well.
    """

    def __init__(self, call: Call, batch: Batch) -> None:
        assert batch.program is not None
        call = call.part(batch.entries)
        self.graph, self.forms, self.arguments = call.graph, call.forms, call.values
        self.program, self.layout = batch.program, batch.layout
        self.leads: list[Tensor] = call.values[call.lists(scalars=False)[0]]  # for their shapes
        self.device = self.leads[0].device

    @functools.cached_property
    def known(self) -> dict[int, Any]:
        """A number if all entries share one, and otherwise a list of them."""
        given = list(self.arguments)
        _, lists, singles = tensor_arguments(self.graph, self.forms)
        for a in lists + singles:
            given[a] = None if is_on_device(given[a]) else given[a]
        return native.scalars_on_host(
            self.graph.handle, self.program.handle, len(self.leads), given
        )

    def __missing__(self, index: int) -> Tensor:
        value = self.program.values[index]
        if index in self.known:
            wide = torch.float64 if value.dtype.is_floating_point else torch.int64
            # Only these take every number without a complaint.
            is_whole = value.dtype in (torch.float32, torch.int32)
            found = upload(self.known[index], value.dtype if is_whole else wide, self.device)
        else:
            found = self._compute(value)
        result = self[index] = found.to(value.dtype)
        return result

    def _compute(self, value: Value) -> Tensor:
        if not value.inputs:
            given = self.arguments[value.literal]
            return (given if isinstance(given, Tensor) else torch.stack(given)).to(self.device)
        if value.op == "convert":
            return self[value.inputs[0]]
        count = OPS[value.op].operands
        operands = [self[i] for i in value.inputs[:count]]
        parameters = [self.shared(i) for i in value.inputs[count:]]
        if value.op in reference.SCALED_OPERAND or not any(map(torch.is_tensor, parameters)):
            return reference.elementwise(value.op, *operands, *parameters)
        rows = zip(*(self[i].expand(len(self.leads)) for i in value.inputs), strict=True)
        return torch.stack([reference.elementwise(value.op, *row) for row in rows])

    def shared(self, index: int) -> Any:
        """A number if the host knows one for all entries, and otherwise the tensor."""
        number = self.known.get(index, [])
        return self[index] if isinstance(number, list) else number
