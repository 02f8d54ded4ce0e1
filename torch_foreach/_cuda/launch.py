"""Runs a pass over dense entries as one generated kernel; see Note [Kernel tables]."""

import functools
import hashlib
import itertools
import linecache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import functions, source
from .batches import Batch
from .dtypes import Place, wide_type
from .expressions import REDUCTIONS
from .program import Pass, Step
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


def run(sweep: Pass, batch: Batch, scalars: Scalars) -> list[list[Tensor]] | None:
    """As `chain.run`, but None, with nothing done, if the pass has no kernel."""
    device, on_gpu = batch.device, batch.device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():
        return None  # a CUDA graph would outlive the tables
    keys = [_reduction_key(sweep.steps[i], sweep.steps, scalars) for i in sweep.reductions]
    folds = tuple(REDUCTIONS[key] for key in keys if key is not None)
    if len(folds) < len(keys) or (written := _source(sweep, folds)) is None:
        return None

    outputs, columns = [], [batch.values[argument] for argument in written.reads]
    for _, dtype, argument in sweep.sinks:
        if argument is None:
            outputs.append([torch.empty_like(x, dtype=dtype) for x in batch.leads])
        columns.append(outputs[-1] if argument is None else batch.values[argument])

    queue = _Queue(device, torch.cuda.current_stream(device).cuda_stream if on_gpu else 0)
    sizes = tuple(map(Tensor.numel, batch.leads))
    blocks = _blocks(queue, sizes)
    table = _table(queue, sizes, tuple([tuple(map(Tensor.data_ptr, xs)) for xs in columns]))
    count = blocks.firsts[-1]
    partials = torch.empty(len(folds), count, dtype=torch.float64, device=device)
    words = _words(sweep, batch, scalars) if sweep.scalars else table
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
        scalars[index] = joined.to(sweep.steps[index].dtype)
    return outputs


@functools.cache
def load(text: str) -> Any:
    """The kernel for this source. Triton reads a function's source back, through `linecache`."""
    name = f"<torch_foreach kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace = dict(vars(functions))
    exec(compile(text, name, "exec"), namespace)
    return namespace["foreach_pass"]


_source = functools.cache(source.write)


def _reduction_key(
    step: Step, steps: list[Step], scalars: Scalars
) -> tuple[str, float | None] | None:
    """The step's row of `REDUCTIONS`, if it has one and float64 is wide enough for its terms."""
    dtype, last = steps[step.inputs[0]].dtype, step.inputs[-1]
    parameter = as_numbers(scalars[last]) if steps[last].place == Place.HOST else None
    key = step.op, parameter
    if isinstance(parameter, list) or (key == ("norm", 2) and dtype == torch.float64):
        return None
    is_exact = dtype.is_floating_point or step.op in ("all", "any")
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


def _words(sweep: Pass, batch: Batch, scalars: Scalars) -> Tensor:
    """The table of scalars. All that come from the host travel in one copy."""
    columns: dict[Place, list[Tensor]] = {Place.HOST: [], Place.DEVICE: []}
    for index in sweep.scalars:
        value = scalars[index]
        bits = value.to(wide_type(value.dtype)).view(torch.int64)
        columns[sweep.steps[index].place].append(bits.expand(len(batch.entries)))
    host, device = columns.values()
    parts = [upload(torch.stack(host, 1), batch.device)] if host else []
    parts += [column.unsqueeze(1) for column in device]
    return torch.cat(parts, 1) if device else parts[0]
