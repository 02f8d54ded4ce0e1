"""`weights`: the tensors of a model on which arithmetic makes sense."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.private_torch import memory_of, never_compiled, raw_values
from .._core.trees import MAPPINGS
from .glossary import explained


def is_weight(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _named(prefix: str, container: Any) -> Iterator[tuple[Any, Tensor]]:
    for key, item in container.items() if isinstance(container, MAPPINGS) else enumerate(container):
        name = f"{prefix}{key}" if prefix else key
        if str(key).endswith("_extra_state"):  # a module's own notes, and maybe a copy
            continue
        if isinstance(item, Tensor):
            yield name, item
        elif isinstance(item, (list, tuple, *MAPPINGS)):
            yield from _named(f"{name}.", item)


def _elements(x: Tensor) -> Any:
    """Equal for tensors of the same elements, even if one is transposed or reshaped."""
    if hasattr(x, "__tensor_flatten__"):  # a wrapper, such as DTensor
        parts = [getattr(x, name) for name in x.__tensor_flatten__()[0]]
        return tuple(_elements(part) for part in parts if isinstance(part, Tensor))
    if x.is_mkldnn or x.is_nested:
        return id(x)
    if x.layout != torch.strided:
        return _elements(raw_values(x) if x.is_sparse else x.values())
    runs: list[tuple[int, int]] = []
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0], runs[-1][1] * size
        elif size != 1:
            runs.append((stride, size))
    return memory_of(x), x.dtype, x.storage_offset(), *runs


@never_compiled
@explained
def weights(model: torch.nn.Module | Mapping[str, Any]) -> dict[str, Tensor]:
    """The floating-point tensors of a model or a state dict, with tied ones once.

    They are the model's own memory, under the names of its `state_dict()`, so an in-place op
    updates it. A tied tensor has its first name. Counters such as BatchNorm's are left out.

    >>> model, target = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    >>> list(fe.lerp_(fe.weights(target), fe.weights(model), 0.005))
    ['weight', 'bias', 'running_mean', 'running_var']
    """
    is_module = isinstance(model, torch.nn.Module)
    state = model.state_dict(keep_vars=True) if isinstance(model, torch.nn.Module) else model
    if not isinstance(state, Mapping):
        raise TypeError(
            f"foreach.weights: model must be a Module or a state dict, not {type(model).__name__}"
        )
    found: dict[Any, tuple[str, Tensor]] = {}
    for name, x in _named("", state):
        if torch.nn.parameter.is_lazy(x):
            raise ValueError(f"foreach.weights: {name} has no values yet; run the model once")
        if is_weight(x):
            found.setdefault(_elements(x), (name, x.detach() if is_module else x))
    return dict(found.values())
