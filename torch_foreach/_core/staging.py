"""The stages of a call, for the shapes and dtypes that it has; see stages.py."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch

from .call import NUMBER, Call
from .graph import Graph, per_graph
from .stages import Shape, Stage, cut, idle_reductions, shapes_in

_MOST_KNOWN = 256
_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")


class Staging(NamedTuple):
    stages: list[Stage]
    shapes: dict[Any, list[Shape | None]]  # of the nodes, by those of an entry's tensors
    idle: dict[Any, frozenset[int]]  # likewise; empty if no entry has an idle reduction
    is_tracked: bool


@per_graph
def _known(graph: Graph) -> dict[Any, Staging]:
    return {}


def staging_of(call: Call) -> tuple[Staging, list[Any]]:
    """Also gives each entry's key into `shapes`. Raises if any entry's tensors do not fit."""
    lists = [call.values[a] for a in call.lists(scalars=False)]
    rows = list(zip(*[map(_SHAPE, xs) for xs in lists], strict=True)) or [()] * len(call.entries)
    try:
        distinct = tuple(dict.fromkeys(rows))
    except TypeError:  # symbolic sizes, on which the compiler then guards
        rows = [tuple([tuple(map(int, shape)) for shape in row]) for row in rows]
        distinct = tuple(dict.fromkeys(rows))
    dtypes = list(zip(*[map(_DTYPE, xs) for xs in lists], strict=True)) or [()]
    numbers = [type(x) for form, x in zip(call.forms, call.values, strict=True) if form is NUMBER]
    known, is_tracked = _known(call.graph), call.is_tracked()
    key = call.forms, distinct, frozenset(dtypes), *numbers, torch.get_default_dtype(), is_tracked
    staging = known.get(key)
    if staging is None:
        if len(known) == _MOST_KNOWN:
            known.clear()
        shapes = {row: _shapes(call, row, rows.index(row)) for row in distinct}
        types = _dtypes(call, dtypes)
        stages = cut(call.graph, [*shapes.values()], types, is_tracked)
        idle = {row: idle_reductions(call.graph, own, types) for row, own in shapes.items()}
        idle = idle if any(idle.values()) else {}
        staging = known[key] = Staging(stages, shapes, idle, is_tracked)
    return staging, rows


def _shapes(call: Call, row: Any, position: int) -> list[Shape | None]:
    try:
        return shapes_in(
            call.graph, dict(zip(call.lists(scalars=False), map(tuple, row), strict=True))
        )
    except (RuntimeError, IndexError) as error:
        label = f"foreach.{call.graph.name}: entry {call.entries[position]}:"
        raise type(error)(f"{label} {error}") from None


def _dtypes(call: Call, rows: list[Any]) -> list[torch.dtype | None]:
    """Those of the nodes, where all entries have the same."""
    programs = [call.part([rows.index(row)]).program() for row in dict.fromkeys(rows)]
    types = [[None] * len(call.graph.nodes) if p is None else p.node_types for p in programs]
    return [own[0] if len(set(own)) == 1 else None for own in zip(*types, strict=True)]
