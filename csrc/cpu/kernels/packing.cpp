// Float32 tiles to packed blocks and back; see Note [Packed state].
//
// Both codes work on the bits of a float, which are a piecewise linear logarithm of it. A shift of
// the bits is then a power or a root, and no element needs a division.
#include <algorithm>
#include <functional>

#include "core/packed.h"
#include "cpu/kernels/parts.h"
#include "ops/simd.h"

namespace foreach::kernels {
namespace {

using simd::F32, simd::U32;
using I32 = simd::Vec<int32_t>;

constexpr int kLanes = simd::kLanes<F32>, kParts = kBlock / kLanes;
using Block = std::array<I32, kParts>;

constexpr int32_t bits_of(float x) { return std::bit_cast<int32_t>(x); }

// A header is a float32, the scale, whose low bits are replaced by a shift.
constexpr int32_t kShiftMask = 31;
constexpr int kFinestGrid = 8, kCoarsestGrid = 21;  // smaller shifts are those of powers
constexpr int32_t kTopCode = 127, kZeroOnGrid = -128;
constexpr int32_t kSize = INT32_MAX, kLeast = bits_of(0x1p-126f), kMost = bits_of(0x1p126f);

[[gnu::always_inline]] inline Block each_part(auto make) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Block{std::bit_cast<I32>(make(I))...};
  }(std::make_integer_sequence<int, kParts>{});
}

// Joins the parts of a block into one vector.
auto joined(auto make, auto join) {
  auto total = make(0);
  for (int i = 1; i < kParts; ++i) total = join(total, make(i));
  return total;
}

constexpr auto kGreater = [](auto a, auto b) { return simd::greater(a, b); };
constexpr auto kLesser = [](auto a, auto b) { return simd::lesser(a, b); };

F32 floats(I32 bits) { return std::bit_cast<F32>(bits); }

// Less one and unsigned, so that a zero is larger than anything else.
U32 zeros_last(I32 size) { return std::bit_cast<U32>(size - 1); }

// Where in [0, 1) each code rounds up, in one step. Steps go by the golden ratio, which spreads any
// run of them evenly, so a slow drift is followed more closely than with random numbers.
struct Thresholds {
  explicit Thresholds(int64_t step) {
    const int32_t turn = static_cast<uint32_t>(step) * 0x9e3779b9;  // so step 0 rounds to nearest
    const float t = turn * 0x1p-31f, cube = t * t * t;
    even = turn ^ 0x80000000;
    central = cube * cube * t * 0.499f + 0.5f;
  }

  uint32_t even;  // as a fraction of 2 ** 32
  // Mostly a half, as noise in a first moment adds up; but at times not, so that nothing stalls.
  float central;
};

// With no negative value: a float format of the block's own, as fine as its range allows. All such
// grids nest, so a new range rounds nothing again. A value below the range stays above zero.
int32_t onto_grid(const Block& x, int32_t top, uint32_t threshold, Block& codes) {
  const uint32_t least =
      simd::fold_lanes(joined([&](int i) { return zeros_last(x[i]); }, kLesser), kLesser) + 1;
  const uint32_t range = top - least;
  const int shift =
      std::clamp<int>(std::bit_width(range + range / 64) - 8, kFinestGrid, kCoarsestGrid);
  const int32_t scale = (top + (1 << shift) - 1) & -(1 << shift);
  const int32_t offset = (threshold >> (32 - shift)) + (kTopCode << shift) - scale;
  codes = each_part([&](int i) {
    const I32 code = simd::greater((x[i] + offset) >> shift, simd::splat<I32>(-kTopCode));
    return x[i] == 0 ? kZeroOnGrid : code;
  });
  return scale | shift;
}

// With signs: about the square root of each value's share of the largest, or the fourth root if
// many are far smaller than that.
int32_t as_roots(const Block& x, const Block& sizes, int32_t top, float threshold, Block& codes) {
  constexpr int kManySmall = 6, kSmall = 7 << 23;
  const int32_t scale = std::max((top + 16) & ~kShiftMask, kLeast);
  const uint32_t bound = std::max(scale - kSmall, 0);
  int small = 0;
  for (const I32& size : sizes) small += simd::count_less(zeros_last(size), bound);
  const int shift = 1 + (small >= kManySmall);
  const float inverse = 1 / std::bit_cast<float>(scale);
  const int32_t offset = bits_of(kTopCode) - (bits_of(1) >> shift);
  codes = each_part([&](int i) {
    const F32 root = floats((simd::bits(floats(sizes[i]) * inverse) >> shift) + offset);
    const F32 raised = floats(simd::bits(root + threshold) | (x[i] & ~kSize));
    return root < 0.5f ? 0 : __builtin_convertvector(raised, I32);
  });
  return scale | shift;
}

void pack_block(const char* from, char* to, const Thresholds& thresholds) {
  const Block x = each_part([&](int i) { return simd::load<I32>(from + i * sizeof(I32)); });
  const Block sizes = each_part([&](int i) { return x[i] & kSize; });
  const int32_t top = simd::fold_lanes(joined([&](int i) { return sizes[i]; }, kGreater), kGreater);
  Block codes{};
  int32_t header = top == 0 ? 0 : bits_of(NAN);
  if (top != 0 && top <= kMost) [[likely]] {
    header = simd::any_sign(joined([&](int i) { return x[i]; }, std::bit_or()))
                 ? as_roots(x, sizes, top, thresholds.central, codes)
                 : onto_grid(x, top, thresholds.even, codes);
  }
  simd::store(to, header);
  simd::store_int8(to + kHeaderBytes, codes);
}

Block unpack_block(const char* from) {
  const auto header = simd::load<int32_t>(from);
  const int32_t shift = header & kShiftMask, scale = header & ~kShiftMask;
  const Block codes =
      each_part([&](int i) { return simd::load_int8(from + kHeaderBytes + i * kLanes); });
  if (shift >= kFinestGrid) {
    const int32_t offset = scale - (kTopCode << shift);
    return each_part(
        [&](int i) { return codes[i] == kZeroOnGrid ? 0 : (codes[i] << shift) + offset; });
  }
  const int32_t offset = bits_of(1) - (bits_of(kTopCode) << shift);
  return each_part([&](int i) {
    const I32 root = simd::bits(__builtin_convertvector(codes[i], F32));
    const I32 share = codes[i] == 0 ? 0 : ((root << shift) + offset) | (root & ~kSize);
    return floats(share) * std::bit_cast<float>(scale);
  });
}

[[gnu::flatten]] void pack(const Instruction& ins, char* const* slots, Span span) {
  const Thresholds thresholds(simd::load<int64_t>(slots[ins.in[1]]));
  const char* from = slots[ins.in[0]];
  char* to = slots[ins.out];
  int64_t left = span.count;
  for (; left >= kBlock; left -= kBlock, from += sizeof(Block), to += kPackedBytes)
    pack_block(from, to, thresholds);
  if (left == 0) return;
  char padded[sizeof(Block)] = {};  // what a tile holds past its end is stale
  std::memcpy(padded, from, left * sizeof(float));
  pack_block(padded, to, thresholds);
}

[[gnu::flatten]] void unpack(const Instruction& ins, char* const* slots, Span span) {
  const char* from = slots[ins.in[0]];
  char* to = slots[ins.out];
  for (int64_t left = span.count; left > 0; left -= kBlock, from += kPackedBytes) {
    for (const I32& part : unpack_block(from))
      simd::store(std::exchange(to, to + sizeof part), part);
  }
}

}  // namespace

void add_packing(KernelLibrary& library) {
  library.pack = pack;
  library.unpack = unpack;
}

}  // namespace foreach::kernels
