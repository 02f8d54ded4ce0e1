"""Entries that hold DTensors. Only this file and _operators.py load before a DTensor is seen."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from . import _operators

_operators.register_once_imported()


def backend_for(forms: str, values: Sequence[Any]) -> ModuleType | None:
    """The module _backend.py, if any argument holds a DTensor."""
    dtensor = getattr(sys.modules.get(_operators.MODULE), "DTensor", None)
    for form, value in zip(forms, values, strict=True) if dtensor else ():
        kinds = set(map(type, value)) if form == "L" else [type(value)]
        if any(dtensor in kind.__mro__ for kind in kinds):
            from . import _backend

            return _backend
    return None


def fsdp_modules(model: torch.nn.Module) -> list[Any]:
    """The modules that may hold gathered copies in place of their parameters, until `reshard()`."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]
