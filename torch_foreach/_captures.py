"""Finds what a function reads from outside itself, so that a trace of it cannot go stale."""

import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

# The way from a function to a value: globals by name and closure cells by index, through helpers.
Path = tuple[str | int, ...]

_IMMUTABLE = (bool, int, float, complex, str, bytes, type(None), torch.dtype)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "torch_foreach", "numpy"}


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(is_constant(item) for item in value)
    return isinstance(value, _IMMUTABLE)


def _is_library_code(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    if isinstance(value, types.BuiltinFunctionType):  # but not a method of some list or dict
        return value.__self__ is None or isinstance(value.__self__, (types.ModuleType, type))
    is_code = isinstance(value, (type, types.FunctionType)) and not hasattr(value, "__wrapped__")
    return is_code and (value.__module__ or "").partition(".")[0] in _LIBRARIES


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def read(function: Any, path: Path) -> Any:
    value = function
    for step in path:
        if step == "__wrapped__":
            value = value.__wrapped__
        elif isinstance(step, str):
            value = value.__globals__[step]
        else:
            value = value.__closure__[step].cell_contents
    return value


def find(function: Any) -> tuple[Path, ...] | None:
    """The paths to watch, or None if the function reads an object whose insides may change."""
    paths: list[Path] = []
    seen = {id(function)}
    pending: list[tuple[Any, Path]] = [(function, ())]
    while pending:
        owner, prefix = pending.pop()
        if not isinstance(owner, types.FunctionType):
            return None
        steps: list[str | int] = ["__wrapped__"]
        if not hasattr(owner, "program"):  # which marks another fused function
            defaults = (*(owner.__defaults__ or ()), *(owner.__kwdefaults__ or {}).values())
            if not is_constant(defaults):
                return None
            steps = [
                name for name in set(_global_names(owner.__code__)) if name in owner.__globals__
            ]
            steps += range(len(owner.__closure__ or ()))
        for step in steps:
            value = read(owner, (step,))
            if _is_library_code(value):
                continue
            paths.append((*prefix, step))
            if not is_constant(value) and id(value) not in seen:
                seen.add(id(value))
                pending.append((value, (*prefix, step)))
    return tuple(paths)
