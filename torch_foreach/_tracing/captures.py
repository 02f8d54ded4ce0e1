"""Finds what a function reads from outside itself, so that a trace of it cannot go stale."""

import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

# The way from a function to a value, through helpers. A step is a kind of place, and a key in it.
Step = tuple[str, Any]
Path = tuple[Step, ...]

_IMMUTABLE = (bool, int, float, complex, str, bytes, type(None), torch.dtype)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "torch_foreach", "numpy"}
_OWN_ATTRIBUTES = {
    *("__wrapped__", "__signature__", "program"),
    *("_run", "_check", "_graph", "_call", "_has_totals"),
}


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_constant(item) for item in value)
    return isinstance(value, _IMMUTABLE)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_library_code(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return _is_library(value.__name__)
    if isinstance(value, types.BuiltinFunctionType):  # but not a method of some list or dict
        return value.__self__ is None or isinstance(value.__self__, (types.ModuleType, type))
    if not isinstance(value, (type, types.FunctionType)) or not _is_library(value.__module__ or ""):
        return False
    # A library also makes closures and classes out of the user's values.
    return getattr(sys.modules.get(value.__module__), value.__name__, None) is value


@functools.lru_cache(256)  # a function that cannot be watched is searched at every call
def _names(code: types.CodeType, opname: str) -> frozenset[str]:
    inner = (_names(c, opname) for c in code.co_consts if isinstance(c, types.CodeType))
    own = frozenset(i.argval for i in dis.get_instructions(code) if i.opname == opname)
    return own.union(*inner)


def _steps(function: Any) -> Iterator[Step]:
    if hasattr(function, "program"):  # which marks another fused function
        yield "attribute", "__wrapped__"
        return
    yield from (("global", name) for name in _names(function.__code__, "LOAD_GLOBAL"))
    yield from (("cell", index) for index in range(len(function.__closure__ or ())))
    yield from (("default", name) for name in function.__kwdefaults__ or ())
    if function.__defaults__:
        yield "attribute", "__defaults__"


def read(function: Any, path: Path) -> Any:
    """The value, or None for a name that is not bound yet."""
    value = function
    for kind, key in path:
        if kind == "global":
            value = value.__globals__.get(key)
        elif kind == "default":
            value = value.__kwdefaults__.get(key)
        elif kind == "attribute":
            value = getattr(value, key)
        else:
            try:
                value = value.__closure__[key].cell_contents
            except ValueError:
                return None
    return value


def reader(function: Any, path: Path) -> Callable[[], Any]:
    """`read`, with no Python in it where possible, as every call of the function pays for it."""
    owner, (kind, key) = read(function, path[:-1]), path[-1]
    if kind == "global":
        return functools.partial(owner.__globals__.get, key)
    if kind == "cell" and read(owner, path[-1:]) is not None:
        return functools.partial(getattr, owner.__closure__[key], "cell_contents")
    return functools.partial(read, owner, path[-1:])


def find(function: Any) -> tuple[Path, ...] | None:
    """The paths to watch, or None if the function reads an object whose insides may change."""
    paths: list[Path] = []
    seen = {id(function)}
    pending: list[tuple[Any, Path]] = [(function, ())]
    while pending:
        owner, prefix = pending.pop()
        if not isinstance(owner, types.FunctionType) or vars(owner).keys() - _OWN_ATTRIBUTES:
            return None
        if not all(map(_is_library, _names(owner.__code__, "IMPORT_NAME"))):
            return None
        for step in _steps(owner):
            value = read(owner, (step,))
            paths.append((*prefix, step))
            if not (_is_constant(value) or _is_library_code(value) or id(value) in seen):
                seen.add(id(value))
                pending.append((value, (*prefix, step)))
    return tuple(paths)
