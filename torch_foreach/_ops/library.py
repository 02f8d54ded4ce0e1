"""What the ops that are written in Python share: their `torch.library` fragment, and `out=`."""

from collections.abc import Callable
from typing import Any

import torch

from .._core.arguments import tensor_lists
from .api import FUNCTIONS

LIBRARY = torch.library.Library("foreach", "FRAGMENT")


def define_composite(schema: str, function: Callable[..., Any]) -> None:
    """Registers an op that only calls other ops, and so needs no derivative or fake kernel."""
    name, returns = schema.partition("(")[0], not schema.endswith("-> ()")
    takes_list = schema.partition("(")[2].startswith("Tensor")

    def kernel(*arguments: Any, **named: Any) -> Any:
        if takes_list:  # a schema's `Tensor[]` has no None
            tensor_lists(name, ["self"], arguments[:1], whole=["self"])
        results = function(*arguments, **named)
        return list(results) if returns else None

    LIBRARY.define(schema)
    LIBRARY.impl(name, kernel, "CompositeImplicitAutograd")


def delivered(name: str, results: Any, out: Any) -> Any:
    """Finished results, or else `out` with a copy of them, under the rules of every op's `out=`."""
    if out is None:
        return results
    if torch.compiler.is_dynamo_compiling():
        return FUNCTIONS["clone"](results, out=out)
    try:
        return FUNCTIONS["clone"](results, out=out)
    except (RuntimeError, TypeError, KeyError) as error:
        error.args = (error.args[0].replace("foreach.clone", f"foreach.{name}"), *error.args[1:])
        raise
