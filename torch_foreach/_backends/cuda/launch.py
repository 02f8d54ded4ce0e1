"""Runs a pass over dense entries as one generated kernel; see Note [Kernel tables]."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.native import native
from ..._core.program import Pass, Value
from . import functions, groups, packing, source
from .expressions import REDUCTIONS
from .scalars import Scalars

Key = tuple[str, float | None]  # of `REDUCTIONS`


def options(is_amd: bool) -> dict[str, bool]:
    """Whether a product and a sum merge into one rounding depends on Triton's version. NVIDIA's
    libdevice also flushes subnormal floats to zero, by an option that AMD's back end rejects."""
    return {"enable_fp_fusion": False} | ({} if is_amd else {"enable_reflect_ftz": False})


_OPTIONS = options(is_amd=torch.version.hip is not None)


def run(sweep: Pass, scalars: Scalars) -> dict[int, list[Tensor]] | None:
    """As `chain.run`, but None, with nothing done, if the pass has no kernel."""
    if (found := kernel_for(sweep, scalars)) is None:
        return None
    written, keys = found
    outputs, writes = {}, []
    for _, dtype, is_output, position in sweep.sinks:
        if is_output:
            outputs[position] = [torch.empty_like(x, dtype=dtype) for x in scalars.leads]
        writes.append((outputs if is_output else scalars.arguments)[position])
    table, partials = _launch(written, sweep, scalars, source.BLOCK, writes, [], len(keys))

    for row, (index, key) in enumerate(zip(sweep.reductions, keys, strict=True)):
        join, offsets = REDUCTIONS[key].join, table[:, 0].contiguous()
        joined = torch.segment_reduce(partials[row], join, offsets=offsets, unsafe=True)
        if key == ("mean", None):
            joined = joined / table[:-1, 1]
        elif key == ("norm", 2):
            joined = joined.sqrt()
        scalars[index] = joined.to(sweep.values[index].dtype)
    return outputs


def run_groups(scalars: Scalars) -> list[Tensor]:
    """A reduction over some dimensions, which has a kernel."""
    (sweep,), (sink,) = scalars.program.passes, scalars.program.sinks
    found, shapes = kernel_for(sweep, scalars), groups.of(scalars.graph, scalars.leads)
    assert found is not None and shapes is not None
    results, counts, lengths, pitches = map(list, zip(*shapes, strict=True))
    outputs = [scalars.leads[0].new_empty(shape, dtype=sink.dtype) for shape in results]
    blocks = [-(-count // source.GROUPS) for count in counts]
    _launch(found[0], sweep, scalars, blocks, [outputs], [lengths, pitches], 0)
    return outputs


def kernel_for(sweep: Pass, scalars: Scalars) -> tuple[source.Source, tuple[Key, ...]] | None:
    found = [_reduction_key(sweep.values[i], scalars) for i in sweep.reductions]
    keys = tuple(key for key in found if key is not None)
    if len(keys) < len(found):
        return None
    if "dims" in scalars.graph.attributes:
        written = source.write_groups(sweep, keys[0], scalars.program.sinks[0].dtype)
    else:
        written = source.write(sweep, keys)
    return written and (written, keys)


def _launch(
    written: source.Source,
    sweep: Pass,
    scalars: Scalars,
    blocks: int | list[int],
    writes: list[Sequence[Tensor]],
    more: list[Any],
    reductions: int,
) -> tuple[Tensor, Tensor]:
    """Returns the table, on the device, and the partial results."""
    device, on_gpu, known = scalars.device, scalars.device.type == "cuda", scalars.known
    reads = [scalars.arguments[argument] for argument in written.reads]
    words = [*(known.get(index, 0) for index in sweep.scalars), *more]
    first_word = source.HEADER + len(reads) + len(writes)
    # A CUDA graph keeps pinned memory that is allocated while it captures, and sends it on replay.
    shape = len(scalars.leads) + 1, first_word + len(words)
    table = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
    count, stride = native.kernel_table(table, scalars.leads, blocks, reads, writes, words)
    table = table.to(device, non_blocking=True)
    for column, index in enumerate(sweep.scalars, first_word):
        if index not in known:
            x = scalars[index]
            table[:-1, column] = x.double().view(torch.int64) if x.is_floating_point() else x
    partials = torch.empty(reductions, count, dtype=torch.float64, device=device)
    with torch.cuda.device(device if on_gpu else -1):
        load(written.text)[(count,)](table, stride, partials, num_warps=written.warps, **_OPTIONS)
    return table, partials


@functools.cache
def load(text: str) -> Any:
    """The kernel for this source. Triton reads a function's source back, through `linecache`."""
    name = f"<torch_foreach kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace = vars(functions) | vars(packing)
    exec(compile(text, name, "exec"), namespace)
    return namespace["foreach_pass"]


def _reduction_key(value: Value, scalars: Scalars) -> Key | None:
    """The value's row of `REDUCTIONS`, if it has one and float64 is wide enough for its terms."""
    first, last = (scalars.program.values[value.inputs[k]] for k in (0, -1))
    key = value.op, None if last.is_swept else scalars.known.get(value.inputs[-1], [])
    if isinstance(key[1], list) or (key == ("norm", 2) and first.dtype == torch.float64):
        return None
    is_exact = first.dtype.is_floating_point or value.op in ("all", "any")
    return key if is_exact and key in REDUCTIONS else None
