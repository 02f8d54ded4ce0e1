// bfloat16 without shuffles. A vector of it is two of float32: the even elements shifted up, and
// the odd ones masked. Elementwise maths does not mind that order.
#pragma once

#include "ops/formats.h"
#include "ops/simd.h"

namespace foreach::kernels::pairs {

using simd::F32, simd::U32;

inline constexpr uint32_t kHigh = 0xffff0000;

inline F32 even(U32 pairs) { return std::bit_cast<F32>(pairs << 16); }
inline F32 odd(U32 pairs) { return std::bit_cast<F32>(pairs & kHigh); }

// For values that bfloat16 holds exactly.
inline U32 pack(F32 even, F32 odd) {
  return (std::bit_cast<U32>(even) >> 16) | (std::bit_cast<U32>(odd) & kHigh);
}

// Rounds to nearest even in 16-bit lanes, and so both halves at once.
inline U32 join(F32 even, F32 odd) {
  using I16 = simd::Vec<int16_t>;
  const U32 a = std::bit_cast<U32>(even), b = std::bit_cast<U32>(odd);
  const I16 kept = std::bit_cast<I16>(pack(even, odd));
  const I16 dropped = std::bit_cast<I16>((a & ~kHigh) | (b << 16));
  // More than half rounds up, and so does half if the kept bits are odd. A comparison gives -1.
  const I16 rounded = kept - ((dropped ^ INT16_MIN) > -(kept & 1));
  // Rounding could carry out of a NaN. A computed NaN is quiet, so its kept bits show what it is.
  return std::bit_cast<U32>((kept & 0x7fff) > 0x7f80 ? kept : rounded);
}

}  // namespace foreach::kernels::pairs
