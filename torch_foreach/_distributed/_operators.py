"""Lets `torch.ops.foreach` take DTensors, which is also how compiled code reaches the kernels.

DTensor refuses an operator that it has no rule for, and a rule needs the class. Importing that
takes a second and few programs want it, so the rules wait until something else imports it.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from .._describe import function_name
from .._library import LIBRARY
from .._table import PUBLIC

MODULE = "torch.distributed.tensor"


def _enter_engine(_: type, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The engine hands DTensors on to _backend.py, just as it does for the list API."""
    return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


def _register(module: ModuleType) -> None:
    names = [
        f"{function_name(op, overload.variant)}.{overload.name}".removesuffix(".")
        for op in PUBLIC
        for overload in op.overloads
    ]
    for name in (*names, "fused", "fused_"):
        torch.library.register_torch_dispatch(
            f"foreach::{name}", module.DTensor, _enter_engine, lib=LIBRARY
        )


class _ImportWatcher:
    """A finder that leaves the finding to the others, and registers once the module has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != MODULE:
            return None
        found = (other.find_spec(name, path, target) for other in sys.meta_path if other != self)
        spec: Any = next(filter(None, found), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == MODULE:  # a loader may serve many modules
                    _register(module)
                    spec.loader.exec_module = execute
                    sys.meta_path.remove(self)

            spec.loader.exec_module = execute_and_register
        return spec


def register_once_imported() -> None:
    if MODULE in sys.modules:
        _register(sys.modules[MODULE])
    else:
        sys.meta_path.insert(0, _ImportWatcher())
