"""Turns whatever a caller passes into the five forms of argument that the engine takes."""

import numbers
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .call import LIST, form_of

_NUMBERS = (bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat)


def _as_number(value: Any) -> Any:
    """A Python number for one of any library, or None."""
    if isinstance(value, _NUMBERS):
        return value
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()  # NumPy's bool and 0-d arrays are no `numbers.Number`
    if isinstance(value, numbers.Integral):
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    return complex(value) if isinstance(value, numbers.Complex) else None


def _checked(label: str, number: Any) -> Any:
    if type(number) is int and not -(2**63) <= number < 2**63:
        raise OverflowError(f"{label} is {number}, which does not fit in 64 bits")
    return number


def _as_list(label: str, items: Iterable[Any], is_scalar: bool) -> list[Any]:
    entries = list(items)
    tensors = [isinstance(entry, Tensor) for entry in entries]
    if all(tensors):
        return entries
    has_tensors = any(tensors)
    for index, entry in enumerate(entries):
        if tensors[index]:
            continue
        number = _checked(f"{label}[{index}]", _as_number(entry))
        if number is None or (has_tensors and not is_scalar):
            wanted = "a number or a 0-d tensor" if is_scalar else "a tensor"
            raise TypeError(f"{label}[{index}] must be {wanted}, not {type(entry).__name__}")
        if has_tensors:
            number = torch.tensor(number, dtype=torch.float64 if type(number) is float else None)
        entries[index] = number
    return entries


def normalise(
    name: str, names: Sequence[str], scalars: Sequence[bool], values: Sequence[Any]
) -> tuple[list[Any] | None, list[Any]]:
    """Returns the keys, if any value is a mapping, and the values in the engine's forms."""
    keys: list[Any] | None = None
    normal: list[Any] = []
    for field, is_scalar, value in zip(names, scalars, values, strict=True):
        label = f"foreach.{name}: {field}"
        if isinstance(value, (Mapping, torch.nn.ParameterDict)):
            keys = list(value.keys()) if keys is None else keys
            missing = [key for key in keys if key not in value]
            if missing:
                raise KeyError(f"{label} lacks the key {missing[0]!r}")
            if len(value) != len(keys):
                extra = [key for key in value if key not in keys]
                raise KeyError(f"{label} has the key {extra[0]!r}, which the first mapping lacks")
            value = [value[key] for key in keys]
        if isinstance(value, Tensor):
            normal.append(value)
        elif isinstance(value, (list, tuple)):
            normal.append(_as_list(label, value, is_scalar))
        elif _as_number(value) is not None:
            normal.append(_checked(label, _as_number(value)))
        elif hasattr(value, "__iter__") and not isinstance(value, str):
            normal.append(_as_list(label, value, is_scalar))
        else:
            wanted = "a scalar" if is_scalar else "an iterable of tensors"
            raise TypeError(f"{label} must be {wanted}, not {type(value).__name__}")
    return keys, normal


def tensor_lists(
    name: str, names: Sequence[str], values: Sequence[Any]
) -> tuple[list[Any] | None, list[Any]]:
    """`normalise` for arguments that can only be lists of tensors."""
    keys, lists = normalise(name, names, [False] * len(values), values)
    for field, value in zip(names, lists, strict=True):
        if form_of(value) is not LIST:
            found = "one tensor" if isinstance(value, Tensor) else "numbers"
            raise TypeError(f"foreach.{name}: {field} must be a list of tensors, not {found}")
    return keys, lists


def integers(name: str, field: str, value: Any) -> tuple[int, ...]:
    """An option that is an int or a sequence of them."""
    items = value if isinstance(value, (list, tuple, range)) else [value]
    if not all([hasattr(item, "__index__") or isinstance(item, int) for item in items]):
        raise TypeError(f"foreach.{name}: {field} must hold ints, and is {value!r}")
    return tuple([item if isinstance(item, int) else operator.index(item) for item in items])


def unspent(given: Any, entries: list[Tensor]) -> Any:
    """What an in-place op returns: the caller's own list, or its entries if it was an iterator."""
    return given if hasattr(given, "__len__") else entries


def keyed(keys: list[Any] | None, entries: Any) -> Any:
    """A dict in place of a tuple of results, if the arguments were mappings."""
    if keys is None or isinstance(entries, Tensor):
        return entries
    return dict(zip(keys, entries, strict=True))


@contextmanager
def naming_keys(keys: Sequence[Any] | None) -> Iterator[None]:
    """Makes an error name entries by their keys, not their positions."""
    try:
        yield
    except (RuntimeError, TypeError, IndexError) as error:
        if keys and error.args and isinstance(error.args[0], str):
            named = re.sub(
                r"(?<=\w)\[(\d+)\]",
                lambda match: (
                    f"[{keys[int(match[1])]!r}]" if int(match[1]) < len(keys) else match[0]
                ),
                error.args[0],
            )
            error.args = (named, *error.args[1:])
        raise
