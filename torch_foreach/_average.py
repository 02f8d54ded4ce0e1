"""`average`: the weighted mean of several models."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ._arguments import keyed, normalise
from ._fuse import kernel


def _is_averaged(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


_MODELS_IN_A_PASS = 30  # each takes two of a program's arguments


@kernel
def _average(first: Any, carried: Any, *models: Any, is_last: bool, **weights: Any) -> Any:
    total = carried
    for x, weight in zip(models, weights.values(), strict=True):
        term = weight * x.emit("widen", x)
        total = term if total is None else total + term
    return total.to(first.dtype) if is_last else total


def average(models: Iterable[Any], weights: Sequence[float] | Tensor | None = None) -> Any:
    """The weighted mean of several lists of tensors, or state dicts, in one pass.

    The weights are divided by their sum. Integer and bool entries are copied from the first model.

    >>> fe.average([{"w": torch.zeros(2)}, {"w": torch.ones(2)}], weights=[1, 3])
    {'w': tensor([0.7500, 0.7500])}
    """
    models = list(models)
    shares = [1.0] * len(models) if weights is None else [float(weight) for weight in weights]
    if not models or len(shares) != len(models):
        raise ValueError(f"foreach.average: got {len(models)} models and {len(shares)} weights")
    total = math.fsum(shares)
    if total == 0 or not math.isfinite(total):
        raise ValueError(f"foreach.average: the weights add up to {total}")
    labels = [f"models[{m}]" for m in range(len(models))]
    keys, lists = normalise("average", labels, [False] * len(models), models)
    for label, tensors in zip(labels, lists, strict=True):
        if not isinstance(tensors, list) or not all([isinstance(x, Tensor) for x in tensors]):
            raise TypeError(f"foreach.average: {label} must be a list of tensors, or a state dict")
        if len(tensors) != len(lists[0]):
            raise RuntimeError(
                f"foreach.average: {label} has {len(tensors)} entries, "
                f"but models[0] has {len(lists[0])}"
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
    for start in range(0, len(floats), _MODELS_IN_A_PASS):
        end = start + _MODELS_IN_A_PASS
        factors = {f"weight{m}": share / total for m, share in enumerate(shares[start:end])}
        means = _average(
            floats[0], means, *floats[start:end], is_last=end >= len(floats), **factors
        )
    found = iter(means or ())
    return keyed(keys, tuple([next(found) if _is_averaged(x) else x.clone() for x in lists[0]]))
