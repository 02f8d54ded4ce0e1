"""Writes a pass as the source of a Triton kernel.

Note [Kernel tables]
Each program of the grid takes one block of one entry. The kernel has four arguments:

owners    the entry of each block
table     a row for each entry: its first block, its size, whether all its tensors start on 16-byte
          boundaries, and their addresses: those read, then those written
scalars   a row for each entry: the pass's scalars, as int64 or as the bits of a float64
partials  a row for each reduction, with a float64 for each block

Only the last two change from one step of training to the next.
"""

import re
from typing import NamedTuple

import torch

from ..._core.program import Pass, Value
from .expressions import ELEMENTWISE, Fold

BLOCK = 2048
HEADER = 3  # the columns of the table that come before the addresses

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

_TEMPLATE = """\
@triton.jit
def sweep(row, scalars, partials, start, live, whole: tl.constexpr):
    {body}


@triton.jit
def foreach_pass(owners, table, scalars, partials):
    block = tl.program_id(0).to(tl.int64)
    entry = tl.load(owners + block).to(tl.int64)
    row = table + entry * {width}
    start = (block - tl.load(row)) * {block}
    left = tl.load(row + 1) - start
    own = scalars + entry * {scalars}
    if (left >= {block}) & (tl.load(row + 2) != 0):
        sweep(row, own, partials + block, start, tl.full([{block}], 1, tl.int1), True)
    else:
        sweep(row, own, partials + block, start, tl.arange(0, {block}) < left, False)
"""


class Source(NamedTuple):
    text: str
    reads: list[int]  # arguments, in the order of the table
    warps: int


def write(sweep: Pass, folds: tuple[Fold, ...]) -> Source | None:
    """None if the pass has a dtype or an op that kernels lack."""
    values = sweep.values
    dtypes = [values[i].dtype for i in sweep.scalars + sweep.elements]
    if not _TYPES.keys() >= {*dtypes, *(sink.dtype for sink in sweep.sinks)}:
        return None

    lines = []
    for column, index in enumerate(sweep.scalars):
        dtype, value = values[index].dtype, f"tl.load(scalars + {column})"
        if dtype.is_floating_point:
            value = _convert(f"{value}.to(tl.float64, bitcast=True)", torch.float64, dtype)
        lines.append(f"v{index} = tl.full([{BLOCK}], {value}, {_TYPES[dtype]})")

    loads = [index for index in sweep.elements if values[index].op == "argument"]
    blocks = [values[index].inputs[0] for index in sweep.elements if values[index].op == "unpack"]
    for column, index in enumerate(loads, HEADER):
        read = f"read(row + {column}, start, live, {_TYPES[values[index].dtype]}, whole)"
        lines.append(f"v{index} = {f'row + {column}' if index in blocks else read}")

    for index in sweep.elements:
        if index not in loads and values[index].op != "pack":
            if (expression := _expression(values[index], values)) is None:
                return None
            lines.append(f"v{index} = {expression}")

    for row, (index, (term, join)) in enumerate(zip(sweep.reductions, folds, strict=True)):
        terms = _substitute(term, [f"v{i}.to(tl.float64)" for i in values[index].inputs])
        joined = f"join_{join}(({terms}).to(tl.float64), live)"
        lines.append(f"tl.store(partials + tl.num_programs(0).to(tl.int64) * {row}, {joined})")

    for column, sink in enumerate(sweep.sinks, HEADER + len(loads)):
        if values[sink.value].op == "pack":
            x, step = values[sink.value].inputs
            lines.append(f"pack(row + {column}, start, live, v{x}, v{step})")
        else:
            lines.append(f"write(row + {column}, start, live, v{sink.value}, whole)")

    text = _TEMPLATE.format(
        body="\n    ".join(lines),
        block=BLOCK,
        width=HEADER + len(loads) + len(sweep.sinks),
        scalars=len(sweep.scalars),
    )
    # Few enough threads that each has at least 16 bytes of every tensor.
    sizes = [values[i].dtype.itemsize for i in loads] + [s.dtype.itemsize for s in sweep.sinks]
    return Source(text, [values[i].literal for i in loads], 4 if 1 in sizes else 8)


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
