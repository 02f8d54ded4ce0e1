// Float32 tiles to packed blocks and back.
//
// Note [Rounding that cannot run away]
// A rule may divide one piece of state by another, so a value that is kept too large, or a divisor
// that is kept too small, can make a step of any size. The kernel knows neither the rule nor its
// rates of decay, and so holds to these for all of them:
// - Nothing stalls. A value that moves by under half a code rounds up or down by turns, without
//   bias. One that moves further rounds to nearest, which adds half as much noise.
// - A signed value never rounds up by over an eighth. Rounding by turns is a random walk, so it
//   leans towards zero by the square of the codes' relative gap, which is large only far below the
//   block's largest value. The odds of straying upwards then fall exponentially, at any rate of
//   decay, and a value that nothing feeds reaches zero before the exact one would be that small.
// - On a grid, a value below the range stays at its foot, unless the state is one that `kFades`.
#include <algorithm>

#include "cpu/kernels/blocks.h"
#include "cpu/kernels/parts.h"

namespace foreach::kernels {
namespace {

using namespace blocks;

constexpr int kLanes = simd::kLanes<F32>, kParts = kBlock / kLanes;
using Block = std::array<I32, kParts>;

// Blocks are scanned this many at a time, which shares the shuffles and hides their latency.
constexpr int kGroup = 8;

template <int kCount>
auto array_of(auto make) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return std::array{make(std::integral_constant<int, I>{})...};
  }(std::make_integer_sequence<int, kCount>{});
}

template <class V>
auto load_block(const char* from) {
  return array_of<kParts>([&](int i) { return simd::load<V>(from + i * sizeof(V)); });
}

// Lane i of the result is the largest lane of `rows[i]`.
template <int kStride = 1>
U32 largest_of_each(const U32* rows) {
  if constexpr (kStride == kLanes) {
    return *rows;
  } else {
    const U32 a = largest_of_each<2 * kStride>(rows),
              b = largest_of_each<2 * kStride>(rows + kStride);
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      return simd::greater(
          simd::shuffle<(I & kStride ? kLanes + I : I)...>(a, b),
          simd::shuffle<(I & kStride ? kLanes + I - kStride : I + kStride)...>(a, b));
    }(std::make_integer_sequence<int, kLanes>{});
  }
}

// What the headers of a group follow from, as the bits of floats.
class Survey {
 public:
  explicit Survey(const char* group) {
    U32 rows[2 * kGroup];
#pragma GCC unroll 8
    for (int b = 0; b < kGroup; ++b) {
      const auto x = load_block<U32>(group + b * sizeof(Block));
      U32 any{}, top, low;  // the last is negated, so that zeros count for nothing
      const auto add = [&](bool is_first, U32 size) {
        top = is_first ? size : simd::greater(top, size);
        low = is_first ? -size : simd::greater(low, -size);
      };
      for (const U32& part : x) any |= part;
      if ((has_sign_[b] = simd::any_sign(any))) {
        for (int i = 0; i < kParts / 2; ++i)
          add(i == 0, simd::greater(x[i] & INT32_MAX, x[i + kParts / 2] & INT32_MAX));
      } else {
        for (int i = 0; i < kParts; ++i) add(i == 0, x[i]);
      }
      rows[b] = top, rows[kGroup + b] = low;
    }
#pragma GCC unroll 4
    for (int at = 0; at < 2 * kGroup; at += kLanes)
      simd::store(found_ + at, largest_of_each(rows + at));
  }

  bool has_sign(int b) const { return has_sign_[b]; }
  int32_t top(int b) const { return found_[b]; }
  // The least size that is not zero. With signs, each element stands for the larger of itself and
  // the one 16 places away, as a lone value near zero is just passing through.
  int32_t low(int b) const { return -found_[kGroup + b]; }

 private:
  int32_t found_[2 * kGroup];
  bool has_sign_[kGroup];
};

// Where in [0, 1) each code rounds up, in one step. Steps go by the golden ratio, which spreads any
// run of them evenly, so a slow drift is followed more closely than with random numbers.
struct Thresholds {
  explicit Thresholds(int64_t step) {
    const int32_t turn = static_cast<uint32_t>(step) * 0x9e3779b9;  // so step 0 rounds to nearest
    bits = turn ^ kSign;
    fraction = (turn >> 8) * 0x1.ffp-25f + 0.5f;  // clear of 0 and 1, so that a whole code stays
  }

  uint32_t bits;  // as a fraction of 2 ** 32
  float fraction;
};

void store_block(char* to, int32_t header, const Block& codes) {
  simd::store(to, header);
  simd::store_int8(to + kHeaderBytes, codes);
}

// How each block of a group is coded: `(bits + offset) >> shift` on a grid, and with the two steps
// swapped for roots.
struct Codings {
  int32_t header[kGroup], offset[kGroup], shift[kGroup];
};

struct Grids : Codings {
  int32_t foot[kGroup];   // the lowest code that means a positive value
  int32_t below[kGroup];  // the code of a value under that
};

struct Roots : Codings {
  int32_t back[kGroup];  // from a root's bits to those that it had under the old scale
  float slow[kGroup];    // the move under which a value rounds by turns; 0 if the shift is new
  float most[kGroup];    // by which a root may be rounded up
  int32_t lean[kGroup];  // less twice a root's bits, 12 times the square of its relative gap
};

// With no negative value: a float format of the block's own, as fine as its range allows. All such
// grids nest, so a new range rounds nothing again.
Grids grids_for(const Survey& survey, const int32_t* old_headers, uint32_t threshold, bool fades) {
  // What fades needs less range, and must stray less: no square root halves its error.
  const auto shift_for = [=](float span) {
    return std::clamp((bits_of(span) >> 23) - 134, kFinestGrid, kCoarsestGrid - fades);
  };
  Grids grids;
#pragma GCC unroll 1  // so that it is vectorised as a loop
  for (int b = 0; b < kGroup; ++b) {
    // Going back to a finer grid takes some room to spare, as each return would round again.
    const float range = survey.top(b) - survey.low(b);
    const int32_t least = shift_for(range * (1 + 0x1p-6f)), most = shift_for(range * (1 + 0x1p-4f));
    const int32_t shift = (old_headers[b] & kShiftMask) == most ? most : least;
    const int32_t scale = (((survey.top(b) - 1) >> shift) + 1) << shift;
    grids.header[b] = scale | shift;
    grids.offset[b] = (threshold >> (32 - shift)) + (kTopCode << shift) - scale;
    grids.shift[b] = shift;
    grids.foot[b] = std::max(-kTopCode, kTopCode + 1 - (scale >> shift));
    grids.below[b] = fades ? kZeroOnGrid : grids.foot[b];
  }
  return grids;
}

// With signs: about the square root of each value's share of the largest, or the fourth or eighth
// root if some are far smaller than that.
Roots roots_for(const Survey& survey, const int32_t* old_headers) {
  // So that no code means a subnormal:
  constexpr int32_t kLeastScale = bits_of(0x1p-94f), kLeastForEighth = bits_of(0x1p-62f);
  Roots roots;
#pragma GCC unroll 1
  for (int b = 0; b < kGroup; ++b) {
    const int32_t scale = std::max((survey.top(b) + 16) & ~kShiftMask, kLeastScale);
    // Going back takes some room to spare here too.
    const int32_t octaves = (survey.top(b) - survey.low(b)) >> 23,
                  was = old_headers[b] & kShiftMask;
    const int32_t shift = 1 + (octaves >= 7 - ((was == 2) | (was == 3))) +
                          ((octaves >= 18 - 4 * (was == 3)) & (scale > kLeastForEighth));
    roots.header[b] = scale | shift;
    roots.offset[b] = bits_of(kTopCode) - (scale >> shift);
    roots.shift[b] = shift;
    roots.back[b] = (roots.header[b] - old_headers[b]) >> shift;
    roots.slow[b] = was == shift ? 0.5f : 0.f;
    roots.most[b] = 1 + std::bit_cast<float>(bits_of(0.125f) - (shift << 23));
    roots.lean[b] = bits_of(12) + 2 * (bits_of(1) + (shift << 23));
  }
  return roots;
}

Block onto_grid(const Block& x, const Grids& grids, int b) {
  return array_of<kParts>([&](int i) {
    const I32 code = (x[i] + grids.offset[b]) >> grids.shift[b];
    return x[i] == 0 ? kZeroOnGrid : code < grids.foot[b] ? grids.below[b] : code;
  });
}

// `old` is the block that these values replace; see Note [Rounding that cannot run away].
Block as_roots(const Block& x, const char* old, const Roots& roots, int b, float threshold) {
  const auto floats = [](I32 bits) { return std::bit_cast<F32>(bits); };
  return array_of<kParts>([&](int i) {
    const I32 sign = x[i] & kSign;
    const I32 bits = ((x[i] ^ sign) >> roots.shift[b]) + roots.offset[b];
    const F32 was = __builtin_convertvector(simd::load_int8(old + kHeaderBytes + i * kLanes), F32);
    const F32 root = floats(bits), moved = floats((bits + roots.back[b]) | sign) - was;
    const F32 off_code = simd::abs(root - ((root + 0x1p23f) - 0x1p23f));
    const F32 by_turns = threshold - off_code * floats(roots.lean[b] - 2 * bits);
    const F32 raised =
        root + (simd::abs(moved) < roots.slow[b] ? by_turns : simd::splat<F32>(0.5f));
    // Far below the first code the lean means nothing, and may be NaN.
    const F32 size = simd::greater(simd::lesser(root * roots.most[b], raised), F32{});
    return __builtin_convertvector(floats(simd::bits(size) | sign), I32);
  });
}

void pack_group(const char* from, char* to, int count, const Thresholds& thresholds, bool fades) {
  int32_t old_headers[kGroup] = {};
  for (int b = 0; b < count; ++b) old_headers[b] = simd::load<int32_t>(to + b * kPackedBytes);
  const Survey survey(from);
  const Grids grids = grids_for(survey, old_headers, thresholds.bits, fades);
  const Roots roots = roots_for(survey, old_headers);
#pragma GCC unroll 1
  for (int b = 0; b < count; ++b, from += sizeof(Block), to += kPackedBytes) {
    const Block x = load_block<I32>(from);
    if (survey.top(b) == 0 || survey.top(b) > bits_of(0x1p127f)) [[unlikely]] {
      store_block(to, survey.top(b) ? bits_of(NAN) | kFinestGrid : 0, {});
    } else if (survey.has_sign(b)) {
      store_block(to, roots.header[b], as_roots(x, to, roots, b, thresholds.fraction));
    } else {
      store_block(to, grids.header[b], onto_grid(x, grids, b));
    }
  }
}

[[gnu::flatten]] void pack_tile(const Instruction& ins, char* const* slots, Span span) {
  const auto step = simd::load<int64_t>(slots[ins.in[1]]);
  const Thresholds thresholds(step);
  const bool fades = step & kFades;
  const char* from = slots[ins.in[0]];
  char* to = slots[ins.out];
  int64_t left = span.count;
  for (; left >= kGroup * kBlock; left -= kGroup * kBlock) {
    pack_group(from, to, kGroup, thresholds, fades);
    from += kGroup * sizeof(Block), to += kGroup * kPackedBytes;
  }
  if (left == 0) return;
  char padded[kGroup * sizeof(Block)] = {};  // what a tile holds past its end is stale
  std::memcpy(padded, from, left * sizeof(float));
  pack_group(padded, to, (left + kBlock - 1) / kBlock, thresholds, fades);
}

[[gnu::flatten]] void unpack_tile(const Instruction& ins, char* const* slots, Span span) {
  char *const in = slots[ins.in[0]], *const out = slots[ins.out];
  for (int64_t at = 0; at < span.count; at += kPack) store(out, at, unpack(in, at));
}

}  // namespace

void add_packing(KernelLibrary& library) {
  library.pack = pack_tile;
  library.unpack = unpack_tile;
}

}  // namespace foreach::kernels
