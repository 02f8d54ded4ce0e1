"""8-bit state in PyTorch's own ops, with the bits of csrc/cpu/kernels/packing.cpp."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK, HEADER_BYTES = 32, 4
BLOCK_BYTES = HEADER_BYTES + BLOCK

# As the bits of a float32.
_ONE, _TOP_CODE, _LEAST, _MOST, _NAN = 0x3F800000, 0x42FE0000, 0x00800000, 0x7E800000, 0x7FC00000
_SIZE, _SIGN = 2**31 - 1, -(2**31)


def _floats(bits: Tensor) -> Tensor:
    return bits.int().view(torch.float32)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _onto_grid(x: Tensor, top: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
    span = top - torch.where(x > 0, x, top).amin(1, keepdim=True)
    widths = 1 << torch.arange(16, 29, device=x.device)
    shift = 8 + (span.long() + span // 64 >= widths).sum(1, keepdim=True).int()
    scale = (top + (1 << shift) - 1) & -(1 << shift)
    threshold = ((turn + 2**31) >> (32 - shift.long())).int()
    codes = (((x - scale + threshold) >> shift) + 127).clamp(min=-127)
    return scale | shift, torch.where(x == 0, -128, codes)


def _as_roots(x: Tensor, top: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
    sizes, scale = x & _SIZE, ((top + 16) & -32).clamp(min=_LEAST)
    small = ((sizes > 0) & (sizes <= scale - (7 << 23))).sum(1, keepdim=True)
    shift = 1 + (small >= 6).int()
    shares = _floats(sizes) * _floats(scale).reciprocal()
    roots = _floats((_bits(shares) >> shift) + (_TOP_CODE - (_ONE >> shift)))
    t = turn.float() * 2**-31
    cube = t * t * t
    codes = torch.where(roots < 0.5, 0, (roots + (cube * cube * t * 0.499 + 0.5)).int())
    return scale | shift, torch.where(x < 0, -codes, codes)


def pack(values: Tensor, step: Any, shape: Any) -> Tensor:
    """Blocks in a tensor of this shape."""
    flat = values.float().flatten()
    x = _bits(F.pad(flat, (0, -len(flat) % BLOCK))).view(-1, BLOCK)
    step = torch.as_tensor(step, dtype=torch.int64).to(x.device, non_blocking=True)
    turn = (step * 0x9E3779B9).int().long()
    top = (x & _SIZE).amax(1, keepdim=True)
    has_sign, is_usual = (x < 0).any(1, keepdim=True), (top > 0) & (top <= _MOST)
    pairs = zip(_as_roots(x, top, turn), _onto_grid(x, top, turn), strict=True)
    header, codes = (torch.where(has_sign, *pair) * is_usual for pair in pairs)
    header = torch.where(top > _MOST, _NAN, header).int()
    return torch.cat([header.view(torch.uint8), codes.to(torch.uint8)], 1).view(shape)


def unpack(blocks: Tensor, shape: torch.Size) -> Tensor:
    rows = blocks.view(-1, BLOCK_BYTES)
    header = rows[:, :HEADER_BYTES].flatten().clone().view(torch.int32).unsqueeze(1)
    codes, shift, scale = rows[:, HEADER_BYTES:].to(torch.int8).int(), header & 31, header & -32
    on_grid = _floats(torch.where(codes == -128, 0, scale + ((codes - 127) << shift)))
    roots = _bits(codes.float())
    shares = torch.where(codes == 0, 0, (((roots - _TOP_CODE) << shift) + _ONE) | (roots & _SIGN))
    values = torch.where(shift >= 8, on_grid, _floats(shares) * _floats(scale))
    return values.flatten()[: shape.numel()].view(shape)
