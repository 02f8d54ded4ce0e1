"""Writes a pass as the source of a Triton kernel.

Note [Kernel tables]
Each program of the grid takes one block of one entry, which it finds in a table of int64s that
csrc/plan/device.cpp makes for each launch. An entry's row has:

- its first block, its size, and whether all its tensors start on 16-byte boundaries;
- a guide: in row k, the entry that has block k * `stride`, from where a search is a step or so;
- the addresses of its tensors: those read, then those written;
- the pass's scalars, as they are or as the bits of a float64;
- for a reduction over some dimensions, the length and the pitch of its groups.

A last row starts with the count of all blocks. `partials` gets a float64 for each block, in a row
for each reduction over whole entries. A block of a reduction over some dimensions is several whole
groups, so it writes their results itself.
"""

import functools
import re
from typing import Any, NamedTuple

import torch

from ..._core.program import Pass, Value
from .expressions import ELEMENTWISE, REDUCTIONS

BLOCK = 2048
GROUPS = 32  # in a block: as columns they fill a cache line, and as rows each has two lines
HEADER = 4  # the columns of the table that come before the addresses

_TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.uint16",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.bool: "tl.int8",  # 0 or 1
}

_ELEMENTWISE = """\
@triton.jit
def sweep(row, partials, start, live, whole: tl.constexpr):
    {body}


@triton.jit(do_not_specialize=["stride"])
def foreach_pass(table, stride, partials):
    block = tl.program_id(0).to(tl.int64)
    row = row_of(table, block, stride, {width})
    start = (block - tl.load(row)) * {block}
    left = tl.load(row + 1) - start
    if (left >= {block}) & (tl.load(row + 2) != 0):
        sweep(row, partials + block, start, tl.full([{block}], 1, tl.int1), True)
    else:
        sweep(row, partials + block, start, tl.arange(0, {block}) < left, False)
"""

_GROUPS = """\
@triton.jit
def terms(row, at, live):
    {body}


@triton.jit(do_not_specialize=["stride"])
def foreach_pass(table, stride, partials):
    block = tl.program_id(0).to(tl.int64)
    row = row_of(table, block, stride, {width})
    length, pitch = tl.load(row + {width} - 2), tl.load(row + {width} - 1)
    start = (block - tl.load(row)) * {groups}
    group = start + tl.arange(0, {groups})
    exists = group < tl.load(row + 1) // length
    first = group // pitch * length * pitch + group % pitch
    total = tl.full([{groups}], {identity}, tl.float64)
    done = length * 0
    while done < length:
        along = done + tl.arange(0, {reach})
        live = (along < length)[:, None] & exists[None, :]
        found = terms(row, along[:, None] * pitch + first[None, :], live)
        total = merge_{join}(total, join_{join}(found, live))
        done += {reach}
    write(row + {column}, start, exists, {result}, False)
"""

_IDENTITIES = {"sum": "0", "min": "INFINITY", "max": "-INFINITY"}
_FINISHED: dict[Any, str] = {("mean", None): "(total / length)", ("norm", 2): "sqrt(total)"}


class Source(NamedTuple):
    text: str
    reads: list[int]  # arguments, in the order of the table
    warps: int


@functools.cache
def write(sweep: Pass, keys: tuple[tuple[str, float | None], ...]) -> Source | None:
    """None if the pass has a dtype or an op that kernels lack. `keys` are its `REDUCTIONS`."""
    values, loads = sweep.values, _loads(sweep)
    read = "read(row + {column}, start, live, {dtype}, whole)"
    lines = _lines(sweep, len(sweep.sinks), read)
    if lines is None or not _TYPES.keys() >= {sink.dtype for sink in sweep.sinks}:
        return None

    for row, (index, key) in enumerate(zip(sweep.reductions, keys, strict=True)):
        joined = f"join_{REDUCTIONS[key].join}({_terms(values[index], key)}, live)"
        lines.append(f"tl.store(partials + tl.num_programs(0).to(tl.int64) * {row}, {joined})")

    for column, sink in enumerate(sweep.sinks, HEADER + len(loads)):
        if values[sink.value].op == "pack":
            x, step = values[sink.value].inputs
            lines.append(f"pack(row + {column}, start, live, v{x}, v{step})")
        else:
            lines.append(f"write(row + {column}, start, live, v{sink.value}, whole)")

    width = HEADER + len(loads) + len(sweep.sinks) + len(sweep.scalars)
    text = _ELEMENTWISE.format(body="\n    ".join(lines), block=BLOCK, width=width)
    # Few enough threads that each has at least 16 bytes of every tensor.
    sizes = [values[i].dtype.itemsize for i in loads] + [s.dtype.itemsize for s in sweep.sinks]
    return Source(text, [values[i].literal for i in loads], 4 if 1 in sizes else 8)


@functools.cache
def write_groups(sweep: Pass, key: tuple[str, float | None], dtype: torch.dtype) -> Source | None:
    """As `write`, for one reduction over some dimensions, with results of this dtype."""
    values, loads, join = sweep.values, _loads(sweep), REDUCTIONS[key].join
    if dtype not in _TYPES or any(values[i].op in ("noise", "dither") for i in sweep.elements):
        return None
    if (lines := _lines(sweep, 1, "read_at(row + {column}, at, live, {dtype})")) is None:
        return None
    text = _GROUPS.format(
        body="\n    ".join([*lines, f"return {_terms(values[sweep.reductions[0]], key)}"]),
        width=HEADER + len(loads) + 1 + len(sweep.scalars) + 2,
        groups=GROUPS,
        reach=BLOCK // GROUPS,
        identity=_IDENTITIES[join],
        join=join,
        column=HEADER + len(loads),
        result=_convert(_FINISHED.get(key, "total"), torch.float64, dtype),
    )
    return Source(text, [values[i].literal for i in loads], 8)


def _loads(sweep: Pass) -> list[int]:
    return [index for index in sweep.elements if sweep.values[index].op == "argument"]


def _lines(sweep: Pass, writes: int, read: str) -> list[str] | None:
    """They compute every value, with the shape of `live`."""
    values, loads, lines = sweep.values, _loads(sweep), []
    if not _TYPES.keys() >= {values[i].dtype for i in sweep.scalars + sweep.elements}:
        return None
    for column, index in enumerate(sweep.scalars, HEADER + len(loads) + writes):
        dtype, value = values[index].dtype, f"tl.load(row + {column})"
        if dtype.is_floating_point:
            value = _convert(f"{value}.to(tl.float64, bitcast=True)", torch.float64, dtype)
        lines.append(f"v{index} = tl.full(live.shape, {value}, {_TYPES[dtype]})")

    blocks = [values[index].inputs[0] for index in sweep.elements if values[index].op == "unpack"]
    for column, index in enumerate(loads, HEADER):
        loaded = read.format(column=column, dtype=_TYPES[values[index].dtype])
        lines.append(f"v{index} = {f'row + {column}' if index in blocks else loaded}")

    for index in sweep.elements:
        if index not in loads and values[index].op != "pack":
            if (expression := _expression(values[index], values)) is None:
                return None
            lines.append(f"v{index} = {expression}")
    return lines


def _terms(reduction: Value, key: tuple[str, float | None]) -> str:
    inputs = [f"v{i}.to(tl.float64)" for i in reduction.inputs]
    return f"({_substitute(REDUCTIONS[key].term, inputs)}).to(tl.float64)"


def _expression(value: Value, values: list[Value]) -> str | None:
    inputs = [f"v{i}" for i in value.inputs]
    dtype = values[value.inputs[-1]].dtype
    match value.op:
        case "convert":
            return _convert(inputs[0], dtype, value.dtype)
        case "spread":
            return inputs[0]
        case "view":
            return f"{inputs[0]}.to({_TYPES[value.dtype]}, bitcast=True)"
        case "unpack":
            return f"unpack({inputs[0]}, start, live)"
        case "dither":
            info = torch.finfo(value.dtype)
            grid = (info.eps, info.eps * info.smallest_normal)
            inputs += [
                f"tl.full([{BLOCK}], {number}, tl.float64).to(tl.float32)" for number in grid
            ]
            rounded = _substitute(str(ELEMENTWISE["dither"]), inputs)
            return _convert(rounded, torch.float32, value.dtype)
    row = ELEMENTWISE.get(value.op)
    line = row[not dtype.is_floating_point] if isinstance(row, tuple) else row
    return line and _as(f"({_substitute(line, inputs)})", value.dtype)


def _substitute(line: str, inputs: list[str]) -> str:
    return re.sub(r"\b[xyzw]\b", lambda name: inputs["xyzw".index(name[0])], line)


def _convert(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if source == target:
        return value
    if source == torch.bfloat16:
        value = f"from_bfloat16({value})"
    if (
        target.is_floating_point and target.itemsize < 4
    ):  # PyTorch too reaches a narrow float through float32
        value = _as(value, torch.float32)
    elif source.is_floating_point and target.itemsize < 4 and target != torch.bool:
        value = _as(value, torch.int64)  # so that it wraps around, and does not saturate
    return f"to_bfloat16({value})" if target == torch.bfloat16 else _as(value, target)


def _as(value: str, dtype: torch.dtype) -> str:
    return f"({value} != 0).to(tl.int8)" if dtype == torch.bool else f"{value}.to({_TYPES[dtype]})"
