"""Averages of models: `EMA` over time, and `average` over several."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import _distributed
from ._api import FUNCTIONS
from ._private_torch import tensor_tables

_FORMAT_VERSION = 1


def _is_averaged(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def moved_towards(average: Any, value: Any, decay: Any) -> Any:
    return average.lerp(value, 1 - decay)


class EMA:
    """An exponential moving average of a model: `average += (1 - decay) * (value - average)`.

    It starts from the model as it is, averages parameters and float buffers in float32 or wider,
    copies integer buffers, and counts tied weights once. Call `update()` after each step, or pass
    it to an optimiser as `ema=`, which then does so within its own pass.

    >>> model = torch.nn.Linear(2, 2)
    >>> ema = fe.EMA(model, decay=0.999)
    >>> ema.update()
    >>> with ema.applied():
    ...     prediction = model(torch.ones(2))
    """

    def __init__(self, model: torch.nn.Module, decay: float = 0.999) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"foreach.EMA: decay must be between 0 and 1, and is {decay}")
        self.decay = decay
        self._fsdp_modules = _distributed.fsdp_modules(model)
        # Places, not tensors: `model.to()` replaces buffers. The averaged ones come first.
        found: dict[int, tuple[str, dict[str, Any], str]] = {}
        for prefix, module in model.named_modules():
            for table in tensor_tables(module):
                for name, tensor in table.items():
                    if tensor is not None:
                        found.setdefault(id(tensor), (f"{prefix}.{name}".lstrip("."), table, name))
        ordered = sorted(found.values(), key=lambda place: not _is_averaged(place[1][place[2]]))
        self._names = [full_name for full_name, _, _ in ordered]
        self._places = [(table, name) for _, table, name in ordered]
        values = [tensor.detach() for tensor in self._values()]
        self._averaged = sum(map(_is_averaged, values))
        self._averages = [
            x.float() if x.is_floating_point() and x.itemsize < 4 else x.clone() for x in values
        ]

    def _values(self) -> list[Tensor]:
        for module in self._fsdp_modules:
            module.reshard()  # a forward pass can leave gathered copies in the parameters' places
        return [table[name] for table, name in self._places]

    def update(self) -> None:
        """Moves the averages towards the model's present values."""
        with torch.no_grad():
            self._update(self._averages[: self._averaged], self._values()[: self._averaged])

    def _update(self, averages: list[Tensor], values: list[Tensor]) -> None:
        if averages:
            FUNCTIONS["lerp_"](averages, values, 1 - self.decay)
        if self._averaged < len(self._places):
            counters = [table[name] for table, name in self._places[self._averaged :]]
            FUNCTIONS["copy_"](self._averages[self._averaged :], counters)

    def _divide(self, groups: list[list[Tensor]]) -> tuple[list[Any], list[Tensor], list[Tensor]]:
        """For an optimiser: the averages for each group of its parameters, or None where it has
        one that is not ours; then the averages and the values that are left."""
        values = self._values()[: self._averaged]
        if [len(group) for group in groups] == [len(values)] and all(
            map(operator.is_, groups[0], values)
        ):
            return [self._averages[: self._averaged]], [], []
        left = {id(value): position for position, value in enumerate(values)}
        shares: list[Any] = []
        for group in groups:
            ids = [id(parameter) for parameter in group]
            is_ours = len(set(ids)) == len(ids) and all([key in left for key in ids])
            shares.append([self._averages[left.pop(key)] for key in ids] if is_ours else None)
        return (
            shares,
            [self._averages[i] for i in left.values()],
            [values[i] for i in left.values()],
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Puts the averages into the model, and its own values back afterwards."""
        with torch.no_grad():
            own = FUNCTIONS["clone"](self._values())
            FUNCTIONS["copy_"](self._values(), self._averages)
        try:
            yield
        finally:
            with torch.no_grad():
                FUNCTIONS["copy_"](self._values(), own)

    def state_dict(self) -> dict[str, Any]:
        """`averages` has the model's names; a tied weight is under the first of its own."""
        averages = dict(zip(self._names, self._averages, strict=True))
        return {"version": _FORMAT_VERSION, "decay": self.decay, "averages": averages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != _FORMAT_VERSION:
            raise ValueError(
                f"foreach.EMA: cannot load a state dict of version {state.get('version')}; "
                f"this release reads version {_FORMAT_VERSION}"
            )
        own, decay = self.state_dict()["averages"], state["decay"]
        for name, tensor in state["averages"].items():
            if name in own and tensor.shape != own[name].shape:
                raise RuntimeError(
                    f"foreach.EMA: {name} has shape {tuple(tensor.shape)} in the state dict, and "
                    f"{tuple(own[name].shape)} in the model"
                )
        with torch.no_grad():
            FUNCTIONS["copy_"](own, state["averages"])
        self.decay = decay
