"""Rewrites of a step's graph that spare a wait for the device, and a pass to unscale gradients."""

from typing import Any

from torch import Tensor

from .._core.graph import Graph
from .._core.rewrite import Rewrite

# Scalar arguments, which select the rewrites.
SKIP, SCALE = "step.skip", "grad.scale"


def gated(graph: Graph, _: Any = None) -> Graph:
    """Where `SKIP` is true, each write stores what was there."""
    if SKIP not in graph.names:
        return graph
    new, skip = Rewrite(graph).copy(), graph.names.index(SKIP)

    def gate(value: int, target: int) -> int:
        if new.nodes[value].head != "pack":
            return new.add("where", skip, target, new.add("as", value, target))
        # The target may hold floats. If it holds blocks, a negative count keeps them.
        x, count, _ = new.nodes[value].inputs
        x = new.add("where", skip, new.add("unpack", target, 0), x)
        return new.add("pack", x, new.add("where", skip, new.number(-1), count), target)

    return new.result(writes=[(gate(value, target), target) for value, target in new.writes])


def inverse_of(scale: Tensor) -> Tensor:
    """With GradScaler's own roundings, which `unscaling` has too."""
    return scale.double().reciprocal().float()


def unscaling(graph: Graph) -> Graph:
    """The second argument, the gradient, is first divided in place by `SCALE`, as GradScaler's
    `unscale_` would. The rule gets it before it is rounded."""
    if SCALE not in graph.names:
        return graph
    new = Rewrite(graph)
    inverse = new.add("reciprocal", new.add("to", graph.names.index(SCALE), literal="float64"))
    product = new.add("mul", 1, new.add("to", inverse, literal="float32"))
    grad = new.moved[graph.arguments[1]] = new.add("assign", product, 1)
    return new.copy().result(writes=[(grad, 1), *new.writes])
