"""Which of a group's state needs more than 8 or 16 bits, by its rule's form and rates of decay."""

import functools
import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.graph import Graph
from .._core.private_torch import constant_when_compiled
from .._core.route import fixed
from .._eager.evaluate import evaluate
from .._tracing.fuse import VARIANT_TYPES
from ._options import Group, plain
from ._roles import Roles

if TYPE_CHECKING:
    from ._base import FusedOptimizer

_LATE = 1e6  # a step at which any correction of bias or warm-up is over


class _Rule(NamedTuple):
    """A group's rule with its options, as constants that Dynamo can pass."""

    update: Any
    lists: tuple[int | None, ...]
    scalars: tuple[str, ...]  # those that are state
    options: tuple[tuple[str, Any], ...]

    def graph(self) -> Graph:
        return self.update._graph(self.lists, dict(self.options) | dict.fromkeys(self.scalars, 0))


def _constant(value: Any) -> Any:
    if isinstance(value := plain(value), Tensor):
        return 1.0 if is_dynamo_compiling() or value.is_meta else value.item()
    return fixed(value) if isinstance(value, (*VARIANT_TYPES, int, float)) else 1.0


def _rule_of(optimizer: "FusedOptimizer", group: Group) -> tuple[Any, ...]:
    rule, keys = optimizer._rule, optimizer.state_keys(group)
    lists = (0, 0, None, None, *[0 if key in keys else None for key in rule.tensors])
    scalars = tuple([key for key in rule.keywords if key in keys])
    given = ({"first": 0} if "first" in rule.keywords else {}) | optimizer.options(group)
    options = tuple([(key, _constant(x)) for key, x in given.items() if key not in scalars])
    return rule.update, lists, scalars, options


def graph_of(optimizer: "FusedOptimizer", group: Group) -> Graph:
    """With no format, clipping or average around the rule."""
    return _Rule(*_rule_of(optimizer, group)).graph()


def cancelling(optimizer: "FusedOptimizer", group: Group) -> tuple[str, ...]:
    """State whose difference is a divisor."""
    return _cancelling(*_rule_of(optimizer, group))


@constant_when_compiled
def _cancelling(*fields: Any) -> tuple[str, ...]:
    graph = _Rule(*fields).graph()
    return tuple(graph.names[a] for a in Roles(graph).cancelling())


def unpackable(optimizer: "FusedOptimizer", group: Group, rank: int) -> tuple[str, ...]:
    """For parameters with so many dimensions. A built-in rule lists its own fragile state."""
    known = optimizer._rule.is_built_in, optimizer._wide_keys(group)
    return _unpackable(*known, rank, *_rule_of(optimizer, group))


@constant_when_compiled
def _unpackable(is_built_in: bool, wide: Any, rank: int, *fields: Any) -> tuple[str, ...]:
    rule = _Rule(*fields)
    return _found_unpackable(rule.graph(), is_built_in, wide, rank, rule)


@functools.lru_cache(64)  # it is asked for each parameter
def _found_unpackable(
    graph: Graph, is_built_in: bool, wide: tuple[str, ...], rank: int, rule: _Rule
) -> tuple[str, ...]:
    roles = Roles(graph)
    found = set() if is_built_in else roles.fragile()
    numerators = [a for a in roles.fading() - found if graph.names[a] not in wide]
    # Once gradients stop, nothing washes rounding errors out. They stay harmless only if each
    # numerator fades well before its divisor does.
    for a, (b, power) in itertools.product(numerators, roles.powers().items()):
        if _share_kept(rule, rank, a) ** 0.75 > _share_kept(rule, rank, b) ** power:
            found |= {a, b}
    return tuple(graph.names[a] for a in found)


def _share_kept(rule: _Rule, rank: int, argument: int) -> float:
    """What a step with no gradient leaves of this state."""
    full = functools.partial(torch.full, dtype=torch.float64, device="cpu")
    lists = tuple(None if x is None else [full((1,) * rank, 0)] for x in rule.lists)
    scalars = {key: [full((), _LATE if key == "step" else 0.5)] for key in rule.scalars}
    call = rule.update._call(lists, dict(rule.options) | scalars)
    arguments = call.arguments(0)
    arguments[argument].fill_(1)
    with torch.no_grad():
        evaluate(call.graph, arguments)
    return abs(arguments[argument].item())
