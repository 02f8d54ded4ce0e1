"""`average`: the weighted mean of several models."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import keyed, normalise
from .._tracing.fuse import kernel


def _is_averaged(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


_MODELS_IN_A_PASS = 30  # each takes two of a program's arguments
_MODELS_WITH_GRADIENTS = 4  # and twice as many with each derivative


@kernel
def _average(first: Any, carried: Any, *models: Any, is_last: bool, **weights: Any) -> Any:
    total = carried
    for x, weight in zip(models, weights.values(), strict=True):
        term = weight * x.emit("widen", x)
        total = term if total is None else total + term
    return total.to(first.dtype) if is_last else total


def _shares(names: list[Any], weights: Iterable[Any] | None) -> list[Any]:
    """Each model's weight over the sum of all: as tensors if any weight needs a gradient."""
    if isinstance(weights, (Mapping, torch.nn.ParameterDict)):
        weights = normalise(
            "average", ["models", "weights"], [True, True], [dict.fromkeys(names, 0), weights]
        )[1][1]
    given = [1.0] * len(names) if weights is None else list(weights)
    if not names or len(given) != len(names):
        raise ValueError(f"foreach.average: got {len(names)} models and {len(given)} weights")
    numbers = [float(w.detach() if isinstance(w, Tensor) else w) for w in given]
    total = math.fsum(numbers)
    if total == 0 or not math.isfinite(total):
        raise ValueError(f"foreach.average: the weights add up to {total}")
    if not any([isinstance(w, Tensor) and w.requires_grad for w in given]):
        return [number / total for number in numbers]
    wide = [torch.as_tensor(w, dtype=torch.float64, device="cpu").reshape(()) for w in given]
    stacked = torch.stack(wide)
    return list(stacked / stacked.sum())


def average(models: Iterable[Any], weights: Iterable[Any] | None = None) -> Any:
    """The weighted mean of several lists of tensors, or state dicts, in one pass.

    The weights are divided by their sum. Integer and bool entries are copied from the first model.
    A mapping of weights goes by the keys of `models` if that is a mapping too, or else by index.

    >>> fe.average([{"w": torch.zeros(2)}, {"w": torch.ones(2)}], weights=[1, 3])
    {'w': tensor([0.7500, 0.7500])}
    """
    by_name = dict(models) if isinstance(models, Mapping) else dict(enumerate(models))
    models, shares = list(by_name.values()), _shares(list(by_name), weights)
    labels = [f"models[{name!r}]" for name in by_name]
    keys, lists = normalise("average", labels, [False] * len(models), models)
    for label, tensors in zip(labels, lists, strict=True):
        if not isinstance(tensors, list) or not all([isinstance(x, Tensor) for x in tensors]):
            raise TypeError(f"foreach.average: {label} must be a list of tensors, or a state dict")
        if len(tensors) != len(lists[0]):
            raise RuntimeError(
                f"foreach.average: {label} has {len(tensors)} entries, "
                f"but {labels[0]} has {len(lists[0])}"
            )
        for entry, (x, first) in enumerate(zip(tensors, lists[0], strict=True)):
            if x.shape != first.shape:
                raise RuntimeError(
                    f"foreach.average: {label}[{keys[entry] if keys else entry!r}] has shape "
                    f"{tuple(x.shape)}, but the first model's has {tuple(first.shape)}"
                )

    floats = [
        [x for x, first in zip(xs, lists[0], strict=True) if _is_averaged(first)] for xs in lists
    ]
    means = None
    has_gradients = torch.is_grad_enabled() and (
        isinstance(shares[0], Tensor) or any([x.requires_grad for xs in floats for x in xs])
    )
    count = _MODELS_WITH_GRADIENTS if has_gradients else _MODELS_IN_A_PASS
    for start in range(0, len(floats), count):
        end = start + count
        factors = {f"weight{m}": share for m, share in enumerate(shares[start:end])}
        means = _average(
            floats[0], means, *floats[start:end], is_last=end >= len(floats), **factors
        )
    found = iter(means or ())
    return keyed(keys, tuple([next(found) if _is_averaged(x) else x.clone() for x in lists[0]]))
