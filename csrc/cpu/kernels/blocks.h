// What packed blocks mean; see Note [Packed state], and docs/formats.md for the layout.
//
// Both codes work on the bits of a float, which are a piecewise linear logarithm of it. A shift of
// the bits is then a power or a root, and nothing needs a division.
#pragma once

#include "core/packed.h"
#include "cpu/kernels/packs.h"

namespace foreach::kernels::blocks {

using simd::F32, simd::U32;
using I32 = simd::Vec<int32_t>;

constexpr int32_t bits_of(float x) { return std::bit_cast<int32_t>(x); }

// A header is a float32, the scale, whose low bits are replaced by a shift.
inline constexpr int32_t kShiftMask = 31;
inline constexpr int kFinestGrid = 8, kCoarsestGrid = 21;  // smaller shifts are those of roots
inline constexpr int32_t kTopCode = 127, kZeroOnGrid = -128, kSign = INT32_MIN;

// The values that lie `at` elements after the start of these blocks.
inline Pack<DType::F32> unpack(const char* first, uint64_t at) {
  const char* const block = first + at / kBlock * kPackedBytes;
  const auto header = simd::load<int32_t>(block);
  const int32_t shift = header & kShiftMask, scale = header & ~kShiftMask;
  const auto codes = [&](int i) {
    return simd::load_int8(block + kHeaderBytes + at % kBlock + i * kPack / 2);
  };
  if (shift >= kFinestGrid) {
    const int32_t offset = scale - (kTopCode << shift);
    return Pack<DType::F32>::of([&](int i) {
      return std::bit_cast<F32>(codes(i) == kZeroOnGrid ? 0 : (codes(i) << shift) + offset);
    });
  }
  const int32_t offset = scale - (bits_of(kTopCode) << shift);
  return Pack<DType::F32>::of([&](int i) {
    const I32 root = simd::bits(__builtin_convertvector(codes(i), F32));
    return std::bit_cast<F32>(root == 0 ? 0 : ((root << shift) + offset) | (root & kSign));
  });
}

}  // namespace foreach::kernels::blocks
