// bfloat16 without shuffles. A vector of it is two of float32: the even elements shifted up, and
// the odd ones masked. Elementwise maths does not mind that order.
#pragma once

#include "ops/formats.h"
#include "ops/simd.h"

namespace foreach::kernels::pairs {

using simd::F32, simd::U32;
using I16 = simd::Vec<int16_t>;

inline constexpr uint32_t kHigh = 0xffff0000;

inline F32 even(U32 pairs) { return std::bit_cast<F32>(pairs << 16); }
inline F32 odd(U32 pairs) { return std::bit_cast<F32>(pairs & kHigh); }

// For values that bfloat16 holds exactly.
inline U32 pack(F32 even, F32 odd) {
  return (std::bit_cast<U32>(even) >> 16) | (std::bit_cast<U32>(odd) & kHigh);
}

// The halves that bfloat16 keeps, and those that it drops.
inline std::array<I16, 2> split(F32 even, F32 odd) {
  const U32 a = std::bit_cast<U32>(even), b = std::bit_cast<U32>(odd);
  return {std::bit_cast<I16>(pack(even, odd)), std::bit_cast<I16>((a & ~kHigh) | (b << 16))};
}

// Rounds up where what is dropped, less half a unit, is above the threshold. A uniform threshold
// makes that stochastic.
inline U32 round(std::array<I16, 2> halves, I16 threshold) {
  const auto [kept, dropped] = halves;
  const I16 rounded = kept - ((dropped ^ INT16_MIN) > threshold);  // a comparison gives -1
  // Rounding could carry out of a NaN. A computed NaN is quiet, so its kept bits show what it is.
  return std::bit_cast<U32>((kept & 0x7fff) > 0x7f80 ? simd::splat<I16>(0x7fc0) : rounded);
}

// To nearest: more than half rounds up, and so does half if the kept bits are odd.
inline U32 round(std::array<I16, 2> halves) { return round(halves, -(halves[0] & 1)); }

inline U32 join(F32 even, F32 odd) { return round(split(even, odd)); }

}  // namespace foreach::kernels::pairs
