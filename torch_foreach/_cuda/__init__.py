"""Entries on CUDA devices. The rest of this package is imported when the first one arrives.

batches    sorts the entries into batches that run together
dtypes     finds the dtype of each node of a graph
program    lowers the graph to typed steps, in passes
scalars    computes the steps that have one value for each entry
chain      runs a pass as a chain of the PyTorch ops in list_ops
launch     or as one Triton kernel, which source writes from expressions and functions
execute    ties these together
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._graph import Graph
from .._route import Outputs

PLAIN_TYPES: set[type] = {Tensor, torch.nn.Parameter}  # which leaves out fake tensors too

generates_kernels = False


def claims(tensors: Sequence[Tensor]) -> bool:
    return PLAIN_TYPES.issuperset(map(type, tensors)) and any(x.is_cuda for x in tensors)


def run(graph: Graph, forms: str, values: Sequence[Any], entries: list[int]) -> Outputs:
    from . import execute

    return execute.run(graph, forms, values, entries, generates_kernels)


def gather(graph: Graph, forms: str, values: Sequence[Any]) -> Tensor | None:
    """A stack or a total, if there is a better way to it than the general two steps."""
    lists = [value for form, value in zip(forms, values, strict=True) if form == "L"]
    if not all(map(claims, lists)):
        return None
    from . import execute

    return execute.gather(graph, forms, values, generates_kernels)
