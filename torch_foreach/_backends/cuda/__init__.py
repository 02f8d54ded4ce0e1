"""The back end for CUDA devices. The rest of this package is imported when it is first needed.

execute    runs a batch, pass by pass
scalars    computes the values that have one number for each entry
chain      runs a pass as a chain of the PyTorch ops in list_ops
launch     or as one Triton kernel, which source writes from expressions, functions and packing
"""

import functools

import torch
from torch import Tensor

from ..._core.call import LIST, TENSORS, Call
from ..._core.private_torch import in_forward_mode, in_func_transform
from ..backend import Batch, Job, Layout

PLAIN_TYPES: set[type] = {Tensor, torch.nn.Parameter}  # which leaves out fake tensors too
_BARELY_SUPPORTED = {torch.uint16, torch.uint32}  # by PyTorch's ops
_BORROWING_SHAPES = ("like", "noise", "out", "unpack")  # from a tensor that is not read for it

generates_kernels = False


def accepts(call: Call, batch: Batch) -> bool:
    graph, first = call.graph, batch.entries[0]
    if batch.program is None or batch.layout is Layout.OPAQUE:
        return False
    swept = [call.values[a][first] for a in call.lists(scalars=False)]
    pairs = [(call.forms[a], call.values[a]) for a in graph.used]
    tensors = [v[first] if form is LIST else v for form, v in pairs if form in (LIST, *TENSORS)]
    borrows = batch.layout is Layout.BROADCAST and any(
        n.head in _BORROWING_SHAPES for n in graph.nodes
    )
    return (
        all(x.is_cuda and x.device == swept[0].device for x in swept)
        and all(type(x) in PLAIN_TYPES and x.dtype not in _BARELY_SUPPORTED for x in tensors)
        and graph.attributes.keys().isdisjoint(("dims", "format"))
        and not (borrows or in_func_transform() or in_forward_mode())
    )


def prepare(call: Call, batches: list[Batch]) -> list[Job]:
    from . import execute

    return [functools.partial(execute.run, call, batch, generates_kernels) for batch in batches]


def gather(call: Call, batches: list[Batch]) -> Tensor | None:
    from . import execute

    is_whole = sum(len(batch.entries) for batch in batches) == len(call.entries)
    return execute.gather(call, batches, generates_kernels) if is_whole else None
