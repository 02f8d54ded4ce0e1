"""The groups of elements that a reduction over some dimensions joins, as a kernel walks them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.graph import Graph


class Groups(NamedTuple):
    shape: tuple[int, ...]  # of the result
    number: int
    length: int  # of each
    pitch: int  # from one of its elements to the next: 1 for rows


def of(graph: Graph, tensors: Sequence[Tensor]) -> list[Groups] | None:
    """None unless each tensor is contiguous, and the dimensions are neighbours in it."""
    dims, keeps = tuple(graph.dims or ()), "keepdim" in graph.attributes
    found = [_groups(x.shape, dims, keeps) for x in tensors if x.is_contiguous()]
    usable = [groups for groups in found if groups is not None]
    return usable if len(usable) == len(tensors) else None


@functools.lru_cache(maxsize=1024)
def _groups(shape: torch.Size, dims: tuple[int, ...], keeps: bool) -> Groups | None:
    own = sorted(dim % len(shape) for dim in dims if -len(shape) <= dim < len(shape))
    if not own or own != list(range(own[0], own[0] + len(dims))):
        return None
    before, within, after = shape[: own[0]], shape[own[0] : own[-1] + 1], shape[own[-1] + 1 :]
    result = (*before, *[1] * len(within) * keeps, *after)
    return Groups(result, math.prod(result), math.prod(within), math.prod(after))
