"""Lets `torch.ops.foreach` take DTensors, which is also how compiled code reaches the kernels.

DTensor refuses an operator that it has no rule for, and a rule needs the class. Importing that
takes a second and few programs want it, so the rules wait until something else imports it.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

import torch

from ..._core.table import PUBLIC
from ..._ops.describe import function_name
from ..._ops.library import LIBRARY

MODULE = "torch.distributed.tensor"


def _enter_engine(_: type, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The engine hands DTensors on to entries.py, just as it does for the list API."""
    return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


def _register() -> None:
    names = [
        f"{function_name(op, overload.variant)}.{overload.name}".removesuffix(".")
        for op in PUBLIC
        for overload in op.overloads
    ]
    for name in (*names, "fused", "fused_"):
        torch.library.register_torch_dispatch(
            f"foreach::{name}", sys.modules[MODULE].DTensor, _enter_engine, lib=LIBRARY
        )


class _RegisteringLoader:
    """Stands in for the module's loader, which may be shared or immutable, until it is used."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._loader, name)

        def load_and_register(module: Any) -> Any:
            self._spec.loader = self._loader
            if name == "exec_module":
                module.__loader__ = self._loader
            result = attribute(module)
            if _WATCHER in sys.meta_path:
                sys.meta_path.remove(_WATCHER)
                _register()
            return result

        return load_and_register if name in ("exec_module", "load_module") else attribute


class _ImportWatcher:
    """A finder that leaves the finding to Python, which knows every kind of finder."""

    is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != MODULE or self.is_asking:
            return None
        self.is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _RegisteringLoader(spec)
        return spec


_WATCHER = _ImportWatcher()


def register_once_imported() -> None:
    if MODULE in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _WATCHER)
