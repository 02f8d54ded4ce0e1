"""The dtype of each node of a graph, as PyTorch itself gives it for tiny tensors on the CPU."""

import dataclasses
import enum
from typing import Any, NamedTuple

import torch

from .._graph import NUMBERS, Graph
from .._loop import evaluate
from .._table import OPS

NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Place(enum.IntEnum):
    """Where a value lives. An op's result lives in the last of its inputs' places."""

    HOST = 0  # one value for each entry, on the CPU
    DEVICE = 1  # the same, on the GPU
    ELEMENTS = 2  # a tensor for each entry


class Kind(NamedTuple):
    """All that a program needs to know about an argument."""

    dtype: torch.dtype
    place: Place
    rank: int | None  # None for a Python number, and at most 1: promotion tells no more apart


Signature = tuple[Kind, ...]


class Typed(NamedTuple):
    dtype: torch.dtype
    common: torch.dtype  # what an op converts its operands to


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.int64


def infer(graph: Graph, signature: Signature) -> list[Typed]:
    """Raises what PyTorch raises, if it refuses these dtypes."""
    every_node = dataclasses.replace(
        graph, returns=list(range(len(graph.nodes))), writes={}, attributes={}
    )
    tensors = evaluate(every_node, [_example(kind) for kind in signature])
    ranks = dict(zip(graph.arguments, (kind.rank for kind in signature), strict=True))
    examples: list[Any] = []
    types = []
    for index, (node, tensor) in enumerate(zip(graph.nodes, tensors, strict=True)):
        op = OPS.get(node.head)
        operands = [examples[i] for i in node.inputs[: op.operands if op else None]]
        if op or node.head == "widen":
            is_number = not any(map(torch.is_tensor, operands))
        else:
            is_number = node.head in (*NUMBERS, "highest", "lowest") or ranks.get(index, 0) is None
        examples.append(tensor.item() if is_number else tensor)

        common = tensor.dtype
        if node.head in ("all", "any", "argmin", "argmax", "frexp_exponent"):
            common = tensors[node.inputs[0]].dtype
        elif node.head == "ilogb":
            common = torch.float64
        elif op and op.family == "Predicate" and tensor.dtype == torch.bool:
            common = torch.result_type(operands[0], operands[-1])
        types.append(Typed(tensor.dtype, common))
    return types


def _example(kind: Kind) -> Any:
    ones = torch.ones((2,) * (kind.rank or 0), dtype=kind.dtype, device="cpu")
    return ones.item() if kind.rank is None else ones
