"""Checks a constructor's arguments, which have the same bounds in every optimiser."""

from typing import Any

from torch import Tensor

_NOT_NEGATIVE = (
    *("lr", "eps", "weight_decay", "momentum", "alpha", "lr_decay", "momentum_decay"),
    *("initial_accumulator_value", "warmup_steps"),
)
# PyTorch's words for them, which its users' tests look for.
_WORDS = {"lr": "learning rate", "eps": "epsilon value"}


def checked(arguments: dict[str, Any]) -> dict[str, Any]:
    """A group's defaults, from the `locals()` of a constructor."""
    name = type(arguments["self"]).__name__
    skipped = ("self", "params", "common", "__class__")
    defaults = {key: value for key, value in arguments.items() if key not in skipped}

    def require(holds: Any, complaint: str) -> None:
        if not holds:
            raise ValueError(f"foreach.{name}: {complaint}")

    betas = {f"betas[{i}]": beta for i, beta in enumerate(defaults.get("betas", ()))}
    for key, value in (defaults | betas).items():
        require(
            not isinstance(value, Tensor) or value.numel() == 1, f"Tensor {key} must be 1-element"
        )
        if key in _NOT_NEGATIVE:
            require(value >= 0, f"Invalid {_WORDS.get(key, key + ' value')}: {value}")
    require(len(betas) in (0, 2), "betas must be a pair")
    for index, beta in enumerate(betas.values()):
        require(0 <= beta < 1, f"Invalid beta parameter at index {index}: {beta}")
    if "rho" in defaults:
        require(0 <= defaults["rho"] <= 1, f"Invalid rho value: {defaults['rho']}")
    if "etas" in defaults:
        shrink, grow = defaults["etas"]
        require(0 < shrink < 1 < grow, f"Invalid eta values: {shrink}, {grow}")
    if defaults.get("nesterov"):
        holds = defaults["momentum"] > 0 and defaults["dampening"] == 0
        require(holds, "Nesterov momentum requires a momentum and zero dampening")
    return defaults
