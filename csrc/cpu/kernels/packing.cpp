// Float32 tiles to packed blocks and back.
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
    const float t = turn * 0x1p-31f, cube = t * t * t;
    even = turn ^ kSign;
    central = cube * cube * t * 0.499f + 0.5f;
  }

  uint32_t even;  // as a fraction of 2 ** 32
  // Mostly a half, as noise in a first moment adds up; but at times not, so that nothing stalls.
  float central;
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

// With no negative value: a float format of the block's own, as fine as its range allows. All such
// grids nest, so a new range rounds nothing again.
Codings grids_for(const Survey& survey, const int32_t* old_headers, uint32_t threshold) {
  const auto shift_for = [](float span) {
    return std::clamp((bits_of(span) >> 23) - 134, kFinestGrid, kCoarsestGrid);
  };
  Codings grids;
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
  }
  return grids;
}

// With signs: about the square root of each value's share of the largest, or the fourth root if
// some are far smaller than that.
Codings roots_for(const Survey& survey) {
  constexpr int32_t kLeastScale = bits_of(0x1p-94f);  // so that no code means a subnormal
  Codings roots;
#pragma GCC unroll 1
  for (int b = 0; b < kGroup; ++b) {
    const int32_t scale = std::max((survey.top(b) + 16) & ~kShiftMask, kLeastScale);
    const int32_t shift = survey.top(b) - survey.low(b) > 7 << 23 ? 2 : 1;
    roots.header[b] = scale | shift;
    roots.offset[b] = bits_of(kTopCode) - (scale >> shift);
    roots.shift[b] = shift;
  }
  return roots;
}

// A value below the grid's range stays above zero.
I32 onto_grid(I32 x, int32_t offset, int32_t shift) {
  const I32 code = (x + offset) >> shift;
  return x == 0 ? kZeroOnGrid : simd::greater(code, simd::splat<I32>(-kTopCode));
}

I32 as_root(I32 x, int32_t offset, int32_t shift, float threshold) {
  const F32 root = std::bit_cast<F32>(((x & ~kSign) >> shift) + offset);
  const F32 raised = std::bit_cast<F32>(simd::bits(root + threshold) | (x & kSign));
  return root < 0.5f ? 0 : __builtin_convertvector(raised, I32);
}

void pack_group(const char* from, char* to, int count, const Thresholds& thresholds) {
  int32_t old_headers[kGroup] = {};
  for (int b = 0; b < count; ++b) old_headers[b] = simd::load<int32_t>(to + b * kPackedBytes);
  const Survey survey(from);
  const Codings grids = grids_for(survey, old_headers, thresholds.even), roots = roots_for(survey);
#pragma GCC unroll 1
  for (int b = 0; b < count; ++b, from += sizeof(Block), to += kPackedBytes) {
    const Block x = load_block<I32>(from);
    if (survey.top(b) == 0 || survey.top(b) > bits_of(0x1p127f)) [[unlikely]] {
      store_block(to, survey.top(b) ? bits_of(NAN) | kFinestGrid : 0, {});
    } else if (survey.has_sign(b)) {
      store_block(to, roots.header[b], array_of<kParts>([&](int i) {
                    return as_root(x[i], roots.offset[b], roots.shift[b], thresholds.central);
                  }));
    } else {
      store_block(to, grids.header[b], array_of<kParts>([&](int i) {
                    return onto_grid(x[i], grids.offset[b], grids.shift[b]);
                  }));
    }
  }
}

[[gnu::flatten]] void pack_tile(const Instruction& ins, char* const* slots, Span span) {
  const Thresholds thresholds(simd::load<int64_t>(slots[ins.in[1]]));
  const char* from = slots[ins.in[0]];
  char* to = slots[ins.out];
  int64_t left = span.count;
  for (; left >= kGroup * kBlock; left -= kGroup * kBlock) {
    pack_group(from, to, kGroup, thresholds);
    from += kGroup * sizeof(Block), to += kGroup * kPackedBytes;
  }
  if (left == 0) return;
  char padded[kGroup * sizeof(Block)] = {};  // what a tile holds past its end is stale
  std::memcpy(padded, from, left * sizeof(float));
  pack_group(padded, to, (left + kBlock - 1) / kBlock, thresholds);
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
