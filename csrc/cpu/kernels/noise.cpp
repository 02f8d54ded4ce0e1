// A counter-based generator: each value depends only on a key and the element's position.
#include "cpu/kernels/parts.h"
#include "ops/formats.h"
#include "ops/simd.h"

namespace foreach::kernels {
namespace {

// SplitMix64's output function: neighbouring keys give unrelated streams.
uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// MurmurHash3's finaliser, a bijection in which every input bit affects every output bit.
uint32_t avalanche(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

// The random words of one tile. A tile never straddles a multiple of 2 ** 32, so the high half of
// the position can join the key.
class Stream {
 public:
  Stream(const char* key, Span span) {
    const uint64_t mixed = scramble(scramble(simd::load<uint64_t>(key)) + (span.start >> 32));
    first_ = mixed + span.start;
    mask_ = mixed >> 32;
  }

  uint32_t operator[](uint32_t i) const { return avalanche(avalanche(first_ + i) ^ mask_); }

 private:
  uint32_t first_, mask_;
};

void noise(const Instruction& ins, char* const* slots, Span span) {
  const Stream stream(slots[ins.in[0]], span);
  auto* __restrict out = reinterpret_cast<float*>(slots[ins.out]);
  for (uint32_t block = 0; block < span.count; block += kBlock, out += kBlock) {
    for (uint32_t i = 0; i < kBlock; ++i)
      out[i] = static_cast<int32_t>(stream[block + i] >> 8) * 0x1p-24f;
  }
}

// Adds 16 random bits below those that bfloat16 keeps. One word serves two elements.
void dither_bfloat16(const Instruction& ins, char* const* slots, Span span) {
  constexpr uint32_t kHalf = kBlock / 2;
  const Stream stream(slots[ins.in[1]], span);
  const auto* __restrict in = reinterpret_cast<const float*>(slots[ins.in[0]]);
  auto* __restrict out = reinterpret_cast<uint16_t*>(slots[ins.out]);
  const auto round = [](float x, uint32_t random) {
    return (x != x ? formats::BFloat16::kNan : std::bit_cast<uint32_t>(x) + random) >> 16;
  };
  for (uint32_t block = 0; block < span.count; block += kBlock, in += kBlock, out += kBlock) {
#pragma GCC unroll 1
    for (uint32_t i = 0; i < kHalf; ++i) {
      const uint32_t random = stream[block + i];
      out[i] = round(in[i], random & 0xffff);
      out[i + kHalf] = round(in[i + kHalf], random >> 16);
    }
  }
}

}  // namespace

void add_noise(KernelLibrary& library) {
  library.noise = noise;
  library.dither_bfloat16 = dither_bfloat16;
}

}  // namespace foreach::kernels
