"""Runs a pass over dense entries as one generated kernel; see Note [Kernel tables]."""

import functools
import hashlib
import itertools
import linecache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.program import Pass, Value
from . import functions, packing, source
from .expressions import REDUCTIONS
from .scalars import Scalars, as_numbers, upload

# By default libdevice flushes subnormal floats to zero, and whether a product and a sum merge into
# one rounding depends on Triton's version.
OPTIONS = {"enable_reflect_ftz": False, "enable_fp_fusion": False}


class _Queue(NamedTuple):
    """A table belongs to the stream that sent it: another might read it too early, or too late."""

    device: torch.device
    stream: int


class _Blocks(NamedTuple):
    firsts: list[int]  # the first block of each entry, and then the count of all
    offsets: Tensor  # the same, on the device
    owners: Tensor


def run(sweep: Pass, scalars: Scalars) -> dict[int, list[Tensor]] | None:
    """As `chain.run`, but None, with nothing done, if the pass has no kernel."""
    device, on_gpu = scalars.device, scalars.device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():
        return None  # a CUDA graph would outlive the tables
    keys = [_reduction_key(sweep.values[i], scalars) for i in sweep.reductions]
    folds = tuple(REDUCTIONS[key] for key in keys if key is not None)
    if len(folds) < len(keys) or (written := _source(sweep, folds)) is None:
        return None

    outputs, columns = {}, [scalars.arguments[argument] for argument in written.reads]
    for _, dtype, is_output, position in sweep.sinks:
        if is_output:
            outputs[position] = [torch.empty_like(x, dtype=dtype) for x in scalars.leads]
        columns.append((outputs if is_output else scalars.arguments)[position])

    queue = _Queue(device, torch.cuda.current_stream(device).cuda_stream if on_gpu else 0)
    sizes = tuple(map(Tensor.numel, scalars.leads))
    blocks = _blocks(queue, sizes)
    table = _table(queue, sizes, tuple([tuple(map(Tensor.data_ptr, xs)) for xs in columns]))
    count = blocks.firsts[-1]
    partials = torch.empty(len(folds), count, dtype=torch.float64, device=device)
    words = _words(sweep, scalars) if sweep.scalars else table
    with torch.cuda.device(device if on_gpu else -1):
        load(written.text)[(count,)](
            blocks.owners, table, words, partials, num_warps=written.warps, **OPTIONS
        )

    for index, key, fold, row in zip(sweep.reductions, keys, folds, partials, strict=True):
        joined = torch.segment_reduce(row, fold.join, offsets=blocks.offsets, unsafe=True)
        if key == ("mean", None):
            joined = joined / table[:, 1]
        elif key == ("norm", 2):
            joined = joined.sqrt()
        scalars[index] = joined.to(sweep.values[index].dtype)
    return outputs


@functools.cache
def load(text: str) -> Any:
    """The kernel for this source. Triton reads a function's source back, through `linecache`."""
    name = f"<torch_foreach kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace = vars(functions) | vars(packing)
    exec(compile(text, name, "exec"), namespace)
    return namespace["foreach_pass"]


_source = functools.cache(source.write)


def _reduction_key(value: Value, scalars: Scalars) -> tuple[str, float | None] | None:
    """The value's row of `REDUCTIONS`, if it has one and float64 is wide enough for its terms."""
    first, last = (scalars.program.values[value.inputs[k]] for k in (0, -1))
    key = value.op, None if last.is_swept else as_numbers(scalars[value.inputs[-1]])
    if isinstance(key[1], list) or (key == ("norm", 2) and first.dtype == torch.float64):
        return None
    is_exact = first.dtype.is_floating_point or value.op in ("all", "any")
    return key if is_exact and key in REDUCTIONS else None


@functools.lru_cache(maxsize=64)
def _blocks(queue: _Queue, sizes: tuple[int, ...]) -> _Blocks:
    firsts = [0, *itertools.accumulate(-(-size // source.BLOCK) for size in sizes)]
    offsets = upload(torch.tensor(firsts, device="cpu"), queue.device)
    owners = torch.repeat_interleave(offsets.diff().int(), output_size=firsts[-1])
    return _Blocks(firsts, offsets, owners)


@functools.lru_cache(maxsize=256)
def _table(queue: _Queue, sizes: tuple[int, ...], addresses: tuple[tuple[int, ...], ...]) -> Tensor:
    rows = [
        [first, size, all(address % 16 == 0 for address in own), *own]
        for first, size, *own in zip(_blocks(queue, sizes).firsts, sizes, *addresses, strict=False)
    ]
    return upload(torch.tensor(rows, dtype=torch.int64, device="cpu"), queue.device)


def _words(sweep: Pass, scalars: Scalars) -> Tensor:
    """The table of scalars. All that come from the host travel in one copy."""
    columns = [scalars[index] for index in sweep.scalars]
    columns = [x.double().view(torch.int64) if x.is_floating_point() else x.long() for x in columns]
    on_host = [
        torch.zeros((), dtype=torch.int64, device="cpu") if x.is_cuda else x for x in columns
    ]
    table = upload(torch.stack([x.expand(len(scalars.leads)) for x in on_host], 1), scalars.device)
    for k, column in enumerate(columns):
        if column.is_cuda:
            table[:, k] = column
    return table
