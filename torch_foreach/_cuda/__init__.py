"""Entries on CUDA devices."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._graph import Graph
from .._loop import loop
from .._route import Outputs


def claims(tensors: Sequence[Tensor]) -> bool:
    return any(x.is_cuda for x in tensors)


def run(graph: Graph, forms: str, values: Sequence[Any], entries: list[int]) -> Outputs:
    return loop(graph, forms, values, entries)


def gather(graph: Graph, forms: str, values: Sequence[Any]) -> Tensor | None:
    """A stack or a total, if there is a better way to it than the general two steps."""
    return None
