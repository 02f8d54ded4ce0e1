"""Readings: how the engine can get a step's arguments from any group that is like a known one.

A step reads every group afresh, as schedulers edit them. In Python that would take most of a small
model's step, so Python reads one group of each kind, and notes what it looked at and passed on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._core.native import native
from .._core.private_torch import never_compiled
from . import _rounding
from ._formats import COUNT, LOW, LOW_DTYPES, MASTER_BITS, MASTER_DTYPE, MASTERED, PARTS
from ._options import Group
from ._update import Rule

# Options that name the state to pass, and the parts that round stochastically.
STATE_KEYS, DRAWING_PARTS = "state.keys", "rounding.parts"
_ABSENT, _UNUSUAL = native.option_kind(), native.option_kind(object())
_IDENTICAL = -1  # no value has this kind, so only the very same one fits


class Reading(NamedTuple):
    """csrc/python/collect.cpp takes it as a plain tuple."""

    conditions: list[tuple[str, int, Any]]  # for a key of the group, its kind and a value of it
    state: list[str]  # its columns follow those of the parameters and the gradients
    lists: list[int | None]  # the column for each
    keywords: list[tuple[str, int, Any, int | None]]  # each with one of the sources below
    graph: object | None  # if the engine can run the step by itself
    part: int  # it takes the group's parameters of this one of `PARTS`
    low_size: int  # of an element of the last state, if that is master bits
    packs: bool  # the last state but for those is the count of 8-bit state


_CONSTANT, _COLUMN, _OPTION, _ENTRIES = range(4)  # a value; its place; a key and any index in it


class _Float(float):
    """A number that can be told by its identity."""


class _Int(int):
    """A number that can be told by its identity."""


MARKED = (_Float, _Int)


class _Watched(dict[str, Any]):
    """A copy of a group that notes which keys are asked for, and where each number lies."""

    def __init__(self, group: Group) -> None:
        self.asked: dict[str, None] = {}
        self.places: dict[int, tuple[str, int | None]] = {}
        super().__init__({key: self._marked(x, key) for key, x in group.items() if key != "params"})

    def _marked(self, value: Any, key: str, index: int | None = None) -> Any:
        if isinstance(value, (tuple, list)) and index is None:
            return tuple(self._marked(item, key, at) for at, item in enumerate(value))
        if isinstance(value, Tensor):
            value = value.detach()
        elif isinstance(value, (int, float)) and not isinstance(value, bool):
            value = _Float(value) if isinstance(value, float) else _Int(value)
        else:
            return value
        self.places[id(value)] = key, index
        return value

    def __contains__(self, key: Any) -> bool:
        self.asked[key] = None
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked[key] = None
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked[key] = None
        return super().get(key, default)


@never_compiled
def learn(
    rule: Rule, group: Group, dtype: torch.dtype, read: Callable[[Group], Group]
) -> Reading | None:
    """`read` may pass numbers on, and test them for zero, but not compute with them.

    None if the group holds something that only Python can read.
    """
    watched = _Watched(group)
    options = dict(read(watched))
    keys = options.pop(STATE_KEYS).split()
    conditions = [_condition(group, key) for key in watched.asked]
    if any(kind == _UNUSUAL for _, kind, _ in conditions):
        return None
    if str(dtype) not in options.pop(DRAWING_PARTS, "").split():
        options = {key: x for key, x in options.items() if not key.startswith("rounding.")}
    if (bits := options.pop(MASTER_BITS, None)) is not None and dtype in MASTERED:
        keys, options = [*keys, LOW], options | {MASTER_BITS: bits, MASTER_DTYPE: dtype}
    return _reading(rule, conditions, keys, options, watched, PARTS.index(dtype))


def _condition(group: Group, key: str) -> tuple[str, int, Any]:
    if key not in group:
        return key, _ABSENT, ...
    return key, _IDENTICAL if key == "master_bits" else native.option_kind(group[key]), group[key]


def _reading(
    rule: Rule, conditions: Any, keys: list[str], options: Group, watched: _Watched, part: int
) -> Reading | None:
    columns = {key: at for at, key in enumerate(keys, 2)}
    lists = [0, 1, None, *(columns.pop(key, None) for key in (LOW, *rule.tensors))]
    keywords: list[Any] = [(key, _COLUMN, at, None) for key, at in columns.items()]
    for key in [key for key in options if key not in columns]:
        if key == _rounding.ENTRIES:
            keywords.append((key, _ENTRIES, None, None))
        elif id(options[key]) in watched.places:
            keywords.append((key, _OPTION, *watched.places[id(options[key])]))
        else:
            keywords.append((key, _CONSTANT, options[key], None))
    if any(isinstance(value, (tuple, list)) for _, _, value, _ in keywords):
        return None
    graph, update = None, cast(Any, rule.update)
    if rule.is_built_in and _rounding.COUNT not in options:
        scalars = {key: value if source == _CONSTANT else 0 for key, source, value, _ in keywords}
        traced = update._graph(tuple(lists), scalars)
        graph = None if traced.is_staged else traced.handle
    low_size = LOW_DTYPES[int(options[MASTER_BITS])].itemsize if LOW in keys else 0
    return Reading(conditions, keys, lists, keywords, graph, part, low_size, COUNT in keys)
