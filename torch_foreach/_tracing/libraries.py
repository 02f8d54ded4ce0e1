"""What a trace may assume of the standard library, NumPy and PyTorch, which it cannot watch."""

import sys
import types
from collections.abc import Sequence
from typing import Any

import torch

from .questions import is_library
from .symbol import CALLS

PURE_MODULES = {"math", "cmath", "operator", "functools", "itertools", "typing", "torch_foreach"}

_IMPURE_BUILTINS = ("open", "input", "eval", "exec", "globals", "__import__")
_OF_TORCH = ("Tensor", "is_tensor", "finfo", "iinfo", "no_grad", "enable_grad")
_GENERATORS = ("random.", "_random.", "secrets.", "uuid.", "numpy.random.")
_DRAWS = ("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson")


def provides(value: Any) -> bool:
    """Whether it is one of their modules, functions or classes."""
    if isinstance(value, types.ModuleType):
        return is_library(value.__name__)
    if isinstance(value, types.BuiltinFunctionType):  # but not a method of some list or dict
        return value.__self__ is None or isinstance(value.__self__, (types.ModuleType, type))
    if not isinstance(value, (type, types.FunctionType)) or not is_library(value.__module__):
        return False
    # A library also makes closures and classes out of the user's values.
    return getattr(sys.modules.get(value.__module__), value.__name__, None) is value


def _home(value: Any) -> str:
    """The name of the module that it is, or comes from."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, (types.BuiltinFunctionType, types.MethodType)):
        return value.__module__ or _home(value.__self__)
    return (
        value if isinstance(value, (type, types.FunctionType)) else type(value)
    ).__module__ or ""


def is_pure(value: Any, attributes: Sequence[str]) -> bool:
    """Whether what they provide, with these attributes, is known to depend on nothing else."""
    library = _home(value).partition(".")[0].lstrip("_")
    for name in attributes:
        value = getattr(value, name, None) if isinstance(value, types.ModuleType) else value
    name = getattr(value, "__name__", "")
    if library == "torch":
        op = name.removeprefix("special_").removeprefix("linalg_").removesuffix("_")
        return op in CALLS or name in _OF_TORCH or isinstance(value, (torch.dtype, float))
    if library == "numpy":
        return isinstance(value, (float, type)) or type(value).__name__ == "ufunc"
    return library in PURE_MODULES or (library == "builtins" and name not in _IMPURE_BUILTINS)


def draws(value: Any) -> bool:
    """Whether it is a random generator, or a function of one."""
    return (
        f"{_home(value)}.".startswith(_GENERATORS)
        or isinstance(value, torch.Generator)
        or any(value is getattr(torch, name) for name in _DRAWS)
    )
