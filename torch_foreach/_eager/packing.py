"""8-bit state in PyTorch's own ops, with the bits of csrc/cpu/kernels/packing.cpp."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK, HEADER_BYTES = 32, 4
BLOCK_BYTES = HEADER_BYTES + BLOCK

# As the bits of a float32.
_TOP_CODE, _LEAST_SCALE, _MOST, _NAN = 0x42FE0000, 0x10800000, 0x7F000000, 0x7FC00000
_SIZE, _SIGN = 2**31 - 1, -(2**31)


def _floats(bits: Tensor) -> Tensor:
    return bits.int().view(torch.float32)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _range(sizes: Tensor, top: Tensor) -> Tensor:
    return top - torch.where(sizes > 0, sizes, top).amin(1, keepdim=True)


def _onto_grid(x: Tensor, top: Tensor, turn: Tensor, old_shift: Tensor) -> tuple[Tensor, Tensor]:
    span = _range(x, top).float()
    least, most = (((_bits(span * (1 + k)) >> 23) - 134).clamp(8, 21) for k in (2**-6, 2**-4))
    shift = torch.where(old_shift == most, most, least)
    scale = (((top - 1) >> shift) + 1) << shift
    threshold = (turn >> (32 - shift)) + (1 << (shift - 1))
    codes = (((x - scale + threshold) >> shift) + 127).clamp(min=-127)
    return scale | shift, torch.where(x == 0, -128, codes)


def _as_roots(x: Tensor, top: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
    sizes, scale = x & _SIZE, ((top + 16) & -32).clamp(min=_LEAST_SCALE)
    shift = 1 + (_range(torch.maximum(*sizes.chunk(2, 1)), top) > 7 << 23).int()
    roots = _floats((sizes >> shift) + (_TOP_CODE - (scale >> shift)))
    t = turn.float() * 2**-31
    cube = t * t * t
    codes = torch.where(roots < 0.5, 0, (roots + (cube * cube * t * 0.499 + 0.5)).int())
    return scale | shift, torch.where(x < 0, -codes, codes)


def pack(values: Tensor, step: Any, old: Tensor) -> Tensor:
    """The blocks that replace these old ones. A negative count of steps keeps them as they are."""
    flat = values.float().flatten()
    x = _bits(F.pad(flat, (0, -len(flat) % BLOCK))).view(-1, BLOCK)
    step = torch.as_tensor(step, dtype=torch.int64).to(x.device, non_blocking=True)
    rows = old.view(-1, BLOCK_BYTES)
    turn, old_shift = (step * 0x9E3779B9).int(), rows[:, :1] & 31
    top = (x & _SIZE).amax(1, keepdim=True)
    has_sign, is_usual = (x < 0).any(1, keepdim=True), (top > 0) & (top <= _MOST)
    pairs = zip(_as_roots(x, top, turn), _onto_grid(x, top, turn, old_shift), strict=True)
    header, codes = (torch.where(has_sign, *pair) * is_usual for pair in pairs)
    header = torch.where(top > _MOST, _NAN | 8, header).int()
    new = torch.cat([header.view(torch.uint8), codes.to(torch.uint8)], 1)
    return torch.where(step < 0, rows, new).view(old.shape)


def unpack(blocks: Tensor, shape: torch.Size) -> Tensor:
    rows = blocks.view(-1, BLOCK_BYTES)
    header = rows[:, :HEADER_BYTES].flatten().clone().view(torch.int32).unsqueeze(1)
    codes, shift, scale = rows[:, HEADER_BYTES:].to(torch.int8).int(), header & 31, header & -32
    on_grid = torch.where(codes == -128, 0, scale + ((codes - 127) << shift))
    roots = _bits(codes.float())
    powers = torch.where(codes == 0, 0, (scale + ((roots - _TOP_CODE) << shift)) | (roots & _SIGN))
    return _floats(torch.where(shift >= 8, on_grid, powers)).flatten()[: shape.numel()].view(shape)
