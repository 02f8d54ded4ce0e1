"""8-bit state in PyTorch's own ops, with the bits of csrc/cpu/kernels/packing.cpp."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK, HEADER_BYTES = 32, 4
BLOCK_BYTES = HEADER_BYTES + BLOCK
FADES = 2**62  # kFades in csrc/core/packed.h

# As the bits of a float32.
_TOP_CODE, _LEAST_SCALE, _MOST, _NAN = 0x42FE0000, 0x10800000, 0x7F000000, 0x7FC00000
_LEAST_FOR_EIGHTH, _ONE, _TWELVE = 0x20800000, 0x3F800000, 0x41400000
_SIZE, _SIGN = 2**31 - 1, -(2**31)


def _floats(bits: Tensor) -> Tensor:
    return bits.int().view(torch.float32)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _range(sizes: Tensor, top: Tensor) -> Tensor:
    return top - torch.where(sizes > 0, sizes, top).amin(1, keepdim=True)


def _onto_grid(
    x: Tensor, top: Tensor, turn: Tensor, old_shift: Tensor, fades: Tensor
) -> tuple[Tensor, Tensor]:
    span = _range(x, top).float()
    shifts = (((_bits(span * (1 + k)) >> 23) - 134).clamp(min=8) for k in (2**-6, 2**-4))
    least, most = (shift.minimum(21 - fades.int()) for shift in shifts)
    shift = torch.where(old_shift == most, most, least)
    scale = (((top - 1) >> shift) + 1) << shift
    threshold = (turn >> (32 - shift)) + (1 << (shift - 1))
    codes, foot = ((x - scale + threshold) >> shift) + 127, (128 - (scale >> shift)).clamp(min=-127)
    return scale | shift, torch.where(
        (x == 0) | (fades & (codes < foot)), -128, codes.maximum(foot)
    )


def _as_roots(x: Tensor, top: Tensor, turn: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    old_header, was = _fields(old)
    scale, old_shift = ((top + 16) & -32).clamp(min=_LEAST_SCALE), old_header & 31
    octaves = _range(torch.maximum(*(x & _SIZE).chunk(2, 1)), top) >> 23
    is_fourth = octaves >= torch.where(old_shift >> 1 == 1, 6, 7)
    is_eighth = (octaves >= torch.where(old_shift == 3, 14, 18)) & (scale > _LEAST_FOR_EIGHTH)
    shift = 1 + is_fourth.int() + is_eighth.int()
    bits = ((x & _SIZE) >> shift) + (_TOP_CODE - (scale >> shift))
    roots = _floats(bits)
    moved = _floats((bits + ((scale - (old_header & -32)) >> shift)) | (x & _SIGN)) - was
    lean = _floats(_TWELVE + 2 * (_ONE + (shift << 23) - bits))
    by_turns = ((turn >> 8).float() * (511 * 2.0**-33) + 0.5) - (roots - roots.round()).abs() * lean
    raised = roots + torch.where((moved.abs() < 0.5) & (old_shift == shift), by_turns, 0.5)
    codes = raised.fmin(roots * (1 + 0.125 / (1 << shift).float())).clamp(min=0).int()
    return scale | shift, torch.where(x < 0, -codes, codes)


def _fields(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The header of each block, and its codes."""
    header = rows[:, :HEADER_BYTES].flatten().clone().view(torch.int32).unsqueeze(1)
    return header, rows[:, HEADER_BYTES:].to(torch.int8).int()


def pack(values: Tensor, step: Any, old: Tensor) -> Tensor:
    """The blocks that replace these old ones. A negative count of steps keeps them as they are."""
    flat = values.float().flatten()
    x = _bits(F.pad(flat, (0, -len(flat) % BLOCK))).view(-1, BLOCK)
    step = torch.as_tensor(step, dtype=torch.int64).to(x.device, non_blocking=True)
    rows = old.view(-1, BLOCK_BYTES)
    turn, old_shift = (step * 0x9E3779B9).int(), rows[:, :1] & 31
    top = (x & _SIZE).amax(1, keepdim=True)
    has_sign, is_usual = (x < 0).any(1, keepdim=True), (top > 0) & (top <= _MOST)
    roots = _as_roots(x, top, turn, rows)
    pairs = zip(roots, _onto_grid(x, top, turn, old_shift, step >= FADES), strict=True)
    header, codes = (torch.where(has_sign, *pair) * is_usual for pair in pairs)
    header = torch.where(top > _MOST, _NAN | 8, header).int()
    new = torch.cat([header.view(torch.uint8), codes.to(torch.uint8)], 1)
    return torch.where(step < 0, rows, new).view(old.shape)


def unpack(blocks: Tensor, shape: torch.Size) -> Tensor:
    header, codes = _fields(blocks.view(-1, BLOCK_BYTES))
    shift, scale = header & 31, header & -32
    on_grid = torch.where(codes == -128, 0, scale + ((codes - 127) << shift))
    roots = _bits(codes.float())
    powers = torch.where(codes == 0, 0, (scale + ((roots - _TOP_CODE) << shift)) | (roots & _SIGN))
    return _floats(torch.where(shift >= 8, on_grid, powers)).flatten()[: shape.numel()].view(shape)
