"""What the ops that are written in Python share: their `torch.library` fragment, and `out=`."""

from collections.abc import Callable
from typing import Any

import torch

from .api import FUNCTIONS

LIBRARY = torch.library.Library("foreach", "FRAGMENT")


def define_composite(schema: str, kernel: Callable[..., Any]) -> None:
    """Registers an op that only calls other ops, and so needs no derivative or fake kernel."""
    LIBRARY.define(schema)
    LIBRARY.impl(schema.partition("(")[0], kernel, "CompositeImplicitAutograd")


def write_out(name: str, results: Any, out: Any) -> Any:
    """Copies finished results to `out`, under the rules of every other op's `out=`."""
    if torch.compiler.is_dynamo_compiling():
        return FUNCTIONS["clone"](results, out=out)
    try:
        return FUNCTIONS["clone"](results, out=out)
    except (RuntimeError, TypeError, KeyError) as error:
        error.args = (error.args[0].replace("foreach.clone", f"foreach.{name}"), *error.args[1:])
        raise
