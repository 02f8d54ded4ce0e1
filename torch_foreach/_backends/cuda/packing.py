"""8-bit state in Triton, with the bits of csrc/cpu/kernels/packing.cpp. A block is a row here."""

# mypy: disable-error-code="import-untyped, import-not-found"
import triton
import triton.language as tl

TOP_CODE = tl.constexpr(0x42FE0000)  # as the bits of a float32


@triton.jit
def rows(x: tl.tensor) -> tl.tensor:
    return tl.reshape(x, [x.shape[0] // 32, 32])


@triton.jit
def floats(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def places(cell: tl.tensor, start: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first byte of each block, and whether the tensor has that block."""
    blocks = start // 32 + tl.arange(0, live.shape[0] // 32)
    first = tl.load(cell).to(tl.pointer_type(tl.int8)) + blocks[:, None] * 36
    return first, tl.max(rows(live).to(tl.int32), 1, keep_dims=True) != 0


@triton.jit
def fields(first: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The header of each block, and its codes."""
    byte = tl.arange(0, 4)[None, :]  # a view of a buffer need not be aligned
    parts = (tl.load(first + byte, exists, other=0).to(tl.int32) & 255) << (8 * byte)
    header = tl.sum(parts, 1, keep_dims=True)
    codes = tl.load(first + 4 + tl.arange(0, 32)[None, :], exists, other=0).to(tl.int32)
    return header, codes


@triton.jit
def unpack(cell: tl.tensor, start: tl.tensor, live: tl.tensor) -> tl.tensor:
    first, exists = places(cell, start, live)
    header, codes = fields(first, exists)
    shift, scale = header & 31, header & -32
    on_grid = tl.where(codes == -128, 0, scale + ((codes - 127) << shift))
    roots = codes.to(tl.float32).to(tl.int32, bitcast=True)
    powers = tl.where(codes == 0, 0, (scale + ((roots - TOP_CODE) << shift)) | (roots >> 31 << 31))
    return tl.reshape(floats(tl.where(shift >= 8, on_grid, powers)), [live.shape[0]])


@triton.jit
def range_of(sizes: tl.tensor, top: tl.tensor) -> tl.tensor:
    return top - tl.min(tl.where(sizes > 0, sizes, top), 1, keep_dims=True)


@triton.jit
def shift_for(span: tl.tensor, fades: tl.tensor) -> tl.tensor:
    shift = tl.maximum((span.to(tl.int32, bitcast=True) >> 23) - 134, 8)
    return tl.minimum(shift, tl.where(fades, 20, 21))


@triton.jit
def onto_grid(
    x: tl.tensor, top: tl.tensor, turn: tl.tensor, old_shift: tl.tensor, fades: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    span = range_of(x, top).to(tl.float32)
    most = shift_for(span * 1.0625, fades)
    shift = tl.where(old_shift == most, most, shift_for(span * 1.015625, fades))
    scale = (((top - 1) >> shift) + 1) << shift
    threshold = (turn >> (32 - shift)) + (1 << (shift - 1))
    codes = ((x - scale + threshold) >> shift) + 127
    foot = tl.maximum(128 - (scale >> shift), -127)
    is_zero = (x == 0) | (fades & (codes < foot))
    return scale | shift, tl.where(is_zero, -128, tl.maximum(codes, foot))


@triton.jit
def as_roots(
    x: tl.tensor, top: tl.tensor, turn: tl.tensor, old_header: tl.tensor, was: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    sizes, scale = x & 0x7FFFFFFF, tl.maximum((top + 16) & -32, 0x10800000)
    old_shift = old_header & 31
    octaves = range_of(tl.max(tl.reshape(sizes, [x.shape[0], 2, 16]), 1), top) >> 23
    is_fourth = octaves >= tl.where(old_shift >> 1 == 1, 6, 7)
    is_eighth = (octaves >= tl.where(old_shift == 3, 14, 18)) & (scale > 0x20800000)
    shift = 1 + is_fourth.to(tl.int32) + is_eighth.to(tl.int32)
    bits = (sizes >> shift) + (TOP_CODE - (scale >> shift))
    roots = floats(bits)
    back = bits + ((scale - (old_header & -32)) >> shift)
    moved = floats(back | (x >> 31 << 31)) - was.to(tl.float32)
    lean = floats(0x41400000 + 2 * (0x3F800000 + (shift << 23) - bits))
    off_code = tl.abs(roots - ((roots + 8388608.0) - 8388608.0))
    by_turns = ((turn >> 8).to(tl.float32) * (511 * 2.0**-33) + 0.5) - off_code * lean
    raised = roots + tl.where((tl.abs(moved) < 0.5) & (old_shift == shift), by_turns, 0.5)
    most = roots * (1 + floats(0x3E000000 - (shift << 23)))
    codes = tl.maximum(tl.where(raised < most, raised, most), 0.0).to(tl.int32)
    return scale | shift, tl.where(x < 0, 0 - codes, codes)


@triton.jit
def pack(
    cell: tl.tensor, start: tl.tensor, live: tl.tensor, values: tl.tensor, step: tl.tensor
) -> None:
    first, exists = places(cell, start, live)
    exists &= tl.min(rows(step), 1, keep_dims=True) >= 0
    old_header, was = fields(first, exists)
    x = rows(tl.where(live, values.to(tl.int32, bitcast=True), 0))
    turn = rows((step * 0x9E3779B9).to(tl.int32))
    fades = tl.min(rows(step), 1, keep_dims=True) >> 62 == 1
    top = tl.max(x & 0x7FFFFFFF, 1, keep_dims=True)
    has_sign, is_usual = tl.min(x, 1, keep_dims=True) < 0, (top > 0) & (top <= 0x7F000000)
    signed_header, signed_codes = as_roots(x, top, turn, old_header, was)
    grid_header, grid_codes = onto_grid(x, top, turn, old_header & 31, fades)
    header = tl.where(has_sign, signed_header, grid_header)
    header = tl.where(is_usual, header, tl.where(top == 0, 0, 0x7FC00008))
    codes = tl.where(is_usual, tl.where(has_sign, signed_codes, grid_codes), 0)
    byte = tl.arange(0, 4)[None, :]
    tl.debug_barrier()  # other threads may still be reading these blocks
    tl.store(first + byte, (header >> (8 * byte)).to(tl.int8), exists)
    tl.store(first + 4 + tl.arange(0, 32)[None, :], codes.to(tl.int8), exists)
