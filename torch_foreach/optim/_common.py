"""What the built-in optimisers share: types, and weight decay that costs nothing when it is off."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from .._tracing.fuse import Fused, fuse
from .._tracing.symbol import Symbol
from ._base import FusedOptimizer, Params
from ._keywords import spell_out
from ._options import Group, check_numbers

Scalar = float | Tensor
Counter = Any  # scalar state: a 0-d tensor, which PyTorch also takes where it asks for a number


def rounding_once(function: Callable[..., None]) -> Fused:
    """`fuse` for a rule that works on wide copies of its tensors, which are stored at its end."""

    @functools.wraps(function)
    def rule(*tensors: Any, **options: Any) -> None:
        if not isinstance(tensors[0], Symbol):
            return function(*tensors, **options)
        copies: list[Any] = [x if x is None else x.emit("widen", x) for x in tensors]
        function(*copies, **options)
        for x, copy in zip(tensors, copies, strict=True):
            if x is not None and copy.written is not None:
                x.overwrite(copy)

    return fuse(rule)


def is_off(value: Scalar) -> bool:
    """A tensor counts as on, whatever its value, as it may have a gradient or change in place."""
    return (type(value) is float or not isinstance(value, Tensor)) and value == 0


class BuiltIn(FusedOptimizer):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith(f"{__package__}."):  # a user's may do anything with `**common`
            spell_out(cls)

    def __init__(self, params: Params, defaults: Group, **common: Any) -> None:
        # These join the groups only if they are on, as PyTorch's checkpoints lack them.
        for key in {"cautious", "rowwise"} & common.keys() & {*self._rules[None].keywords}:
            defaults = defaults | ({key: True} if common.pop(key) else {})
        if "cautious" in common:
            raise TypeError(
                f"foreach.{type(self).__name__}: cautious needs a momentum, and it has none"
            )
        super().__init__(params, defaults, **common)

    def _without_effect(self, group: Group) -> Iterable[str]:
        yield from super()._without_effect(group)
        has_momentum = "cautious" in self._rule.keywords and not is_off(group.get("momentum", 1))
        if group.get("cautious") and not has_momentum:
            yield "cautious has no effect without momentum"

    def _check_group(self, label: str, group: Group) -> None:
        check_numbers(label, self.defaults, group)

    def options(self, group: Group) -> Group:
        options = super().options(group)
        if "weight_decay" in options and is_off(options["weight_decay"]):
            options["weight_decay"] = None
        return options


def decayed(param: Any, grad: Any, lr: Any, weight_decay: Any, decoupled: bool = False) -> Any:
    """Applies weight decay, to the parameter if decoupled and else to the gradient returned."""
    if weight_decay is None:
        return grad
    if decoupled:
        param *= 1 - lr * weight_decay
        return grad
    return grad + weight_decay * param


def cautiously(update: Any, grad: Any, cautious: bool) -> Any:
    """Drops what goes against the gradient, and scales up the rest (Liang et al., 2024)."""
    if not cautious:
        return update
    agrees = (update * grad > 0).to(update.dtype)
    return update * agrees * (1 / agrees.mean().clamp(min=1e-3))
