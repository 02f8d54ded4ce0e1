"""Turns whatever a caller passes into the five forms of argument that the engine takes."""

import numbers
import operator
import re
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import trees
from .call import LIST, form_of
from .trees import Tree

_NUMBERS = (bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat)


class Structure(NamedTuple):
    """Where a call's entries lie in the caller's containers. Flat lists of tensors need none."""

    tree: Tree
    leaves: Sequence[int]  # for each entry; a leaf that is skipped has no entry


def _as_number(value: Any) -> Any:
    """A Python number for one of any library, or None."""
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, Tensor):
        return None
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()  # NumPy's bool and 0-d arrays are no `numbers.Number`
    if isinstance(value, numbers.Integral):
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    return complex(value) if isinstance(value, numbers.Complex) else None


def _overflows(number: Any) -> bool:
    return type(number) is int and not -(2**63) <= number < 2**63


def _refuse_overflow(label: str, number: int) -> None:
    raise OverflowError(f"{label} is {number}, which does not fit in 64 bits")


def _as_list(label: str, entries: list[Any], is_scalar: bool, structure: Structure | None) -> Any:
    """All tensors, or all numbers."""
    tensors = [isinstance(entry, Tensor) for entry in entries]
    if all(tensors):
        return entries
    has_tensors = any(tensors)
    for index, entry in enumerate(entries):
        if tensors[index]:
            continue
        number = _as_number(entry)
        if number is None or (has_tensors and not is_scalar):
            wanted = "a number or a 0-d tensor" if is_scalar else "a tensor"
            raise TypeError(
                f"{label}{key_of(structure, index)} must be {wanted}, not {type(entry).__name__}"
            )
        if _overflows(number):
            _refuse_overflow(label + key_of(structure, index), number)
        if has_tensors:
            number = torch.tensor(number, dtype=torch.float64 if type(number) is float else None)
        entries[index] = number
    return entries


def normalise(
    name: str,
    names: Sequence[str],
    scalars: Sequence[bool],
    values: Sequence[Any],
    whole: Container[str] = (),
) -> tuple[Structure | None, list[Any]]:
    """Returns the structure of the containers, and the values in the engine's forms.

    A None in a list of tensors skips that entry of every value. In a scalar, or in a list that is
    named in `whole`, it could be meant as a default, so there it is an error unless skipped anyway.
    """
    found: dict[int, Tree] = {}  # but for flat lists of tensors, which are ready
    normal = list(values)
    for a, value in enumerate(values):
        if isinstance(value, Tensor):
            continue
        if type(value) in (list, tuple) and all([isinstance(x, Tensor) for x in value]):
            normal[a] = list(value)
        elif not isinstance(value, trees.MAPPINGS) and (number := _as_number(value)) is not None:
            if _overflows(number):
                _refuse_overflow(f"foreach.{name}: {names[a]}", number)
            normal[a] = number
        elif trees.is_container(value) or hasattr(value, "__array__"):
            found[a], normal[a] = trees.flatten(value)
        else:
            wanted = "a scalar" if scalars[a] else "an iterable of tensors"
            raise TypeError(
                f"foreach.{name}: {names[a]} must be {wanted}, not {type(value).__name__}"
            )

    structure = None
    mixed = [a for a, tree in found.items() if not tree.is_tensors]
    has_none = any([leaf is None for a in mixed for leaf in normal[a]])
    if has_none or not all([tree.is_plain for tree in found.values()]):
        structure = _line_up(name, names, scalars, whole, found, normal)
    for a in mixed:
        normal[a] = _as_list(f"foreach.{name}: {names[a]}", normal[a], scalars[a], structure)
    return structure, normal


def _precedence(tree: Tree) -> int:
    return 2 if tree.is_nested or tree.keys is not None else 0 if tree.is_plain else 1


def _line_up(
    name: str,
    names: Sequence[str],
    scalars: Sequence[bool],
    whole: Container[str],
    found: dict[int, Tree],
    values: list[Any],
) -> Structure:
    """Gives every list in `values` the order of the first that has a structure, and drops the
    entries that are skipped."""
    lists = [a for a, value in enumerate(values) if isinstance(value, list)]
    own = {a: found[a] if a in found else trees.plain(len(values[a])) for a in lists}
    highest = max([_precedence(tree) for tree in own.values()])
    first = next(a for a in lists if _precedence(own[a]) == highest)
    like = own[first]

    skipped: set[int] = set()
    for a in lists:
        given = [] if own[a].is_tensors else [leaf for leaf in values[a] if leaf is not None]
        is_scalar = scalars[a] or (len(given) > 0 and _as_number(given[0]) is not None)
        if is_scalar and own[a].is_plain:  # a value for each leaf, however those are nested
            trees.check_lengths(name, (names[a], names[first]), own[a].size, like.size)
        elif a != first:
            values[a] = trees.matched(name, (names[a], names[first]), own[a], values[a], like)
        if not is_scalar and not own[a].is_tensors and names[a] not in whole:
            skipped.update([at for at, leaf in enumerate(values[a]) if leaf is None])
    if not skipped:
        return Structure(like, range(like.size))

    kept = [at for at in range(like.size) if at not in skipped]
    for a, value in enumerate(values):
        if a in own:
            values[a] = [value[at] for at in kept]
        elif isinstance(value, Tensor) and value.shape == (like.size,):
            values[a] = value[kept]
    return Structure(like, kept)


def tensor_lists(
    name: str, names: Sequence[str], values: Sequence[Any], whole: Container[str] = ()
) -> tuple[Structure | None, list[Any]]:
    """`normalise` for arguments that can only be lists of tensors."""
    structure, lists = normalise(name, names, [False] * len(values), values, whole)
    for field, value in zip(names, lists, strict=True):
        if form_of(value) is not LIST:
            found = "one tensor" if isinstance(value, Tensor) else "numbers"
            raise TypeError(f"foreach.{name}: {field} must be a list of tensors, not {found}")
    return structure, lists


def entries_of(
    container: Any, opens: Callable[[Any], bool] = trees.is_container
) -> tuple[Structure | None, list[Any]]:
    """The leaves of one container that are not None, whatever else they are."""
    tree, leaves = trees.flatten(container, opens)
    kept = [at for at, leaf in enumerate(leaves) if leaf is not None]
    if tree.is_plain and len(kept) == tree.size:
        return None, leaves
    return Structure(tree, kept), [leaves[at] for at in kept]


def integers(name: str, field: str, value: Any) -> tuple[int, ...]:
    """An option that is an int or a sequence of them."""
    items = value if isinstance(value, (list, tuple, range)) else [value]
    if not all([hasattr(item, "__index__") or isinstance(item, int) for item in items]):
        raise TypeError(f"foreach.{name}: {field} must hold ints, and is {value!r}")
    return tuple([item if isinstance(item, int) else operator.index(item) for item in items])


def lasting(given: Any) -> Any:
    """The caller's own container, or its items if it is an iterator: an in-place op returns it."""
    if isinstance(given, dict):  # on which the Dynamo of torch 2.16 cannot guard a `hasattr`
        return given
    return list(given) if hasattr(given, "__iter__") and not hasattr(given, "__len__") else given


def rebuilt(structure: Structure | None, entries: Any) -> Any:
    """A result for each entry, in containers like the caller's."""
    if structure is None:
        return entries
    leaves = entries
    if len(entries) != structure.tree.size:
        by_leaf = dict(zip(structure.leaves, entries, strict=True))
        leaves = [by_leaf.get(at) for at in range(structure.tree.size)]
    return trees.unflatten(structure.tree, leaves)


def key_of(structure: Structure | None, entry: int) -> str:
    """What follows an argument's name in an error, such as "[3]" or "['encoder']['bias']"."""
    if structure is None or entry >= len(structure.leaves):
        return f"[{entry}]"
    return trees.path(structure.tree, structure.leaves[entry])


ENTRY_ERRORS = (RuntimeError, TypeError, IndexError, ValueError)


def rename(error: Exception, key: Callable[[int], str]) -> None:
    """Makes an error name its entries as the caller knows them, and not by position."""
    if error.args and isinstance(error.args[0], str):
        text = re.sub(r"(?<=\w)\[(\d+)\]", lambda match: key(int(match[1])), error.args[0])
        error.args = (text, *error.args[1:])


def with_keys(
    structure: Structure | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls a function of flat lists, so that its errors have the structure's keys."""
    if structure is None or torch.compiler.is_dynamo_compiling():
        return function(*args, **kwargs)
    try:
        return function(*args, **kwargs)
    except ENTRY_ERRORS as error:
        rename(error, lambda entry: key_of(structure, entry))
        raise
