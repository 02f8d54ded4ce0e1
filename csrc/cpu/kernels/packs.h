// Packs: the few elements that a loop holds in registers at a time, in any dtype.
//
// Conversions and random ops are written once, on packs. A tile kernel applies one of them to a
// tile, and a printed loop chains them with the table's functors, so both give the same bits.
#pragma once

#include <algorithm>

#include "core/kernel.h"
#include "cpu/kernels/pairs.h"
#include "ops/random.h"

namespace foreach::kernels {

using formats::Storage;

// One vector of 16-bit elements.
inline constexpr int kPack = simd::kBytes / 2;
static_assert(kBlock % kPack == 0);

// Natural order suits any dtype. Where all tensors are bfloat16, the even elements can take one
// float32 vector and the odd ones the other, which needs no shuffles.
enum class Order { Natural, Pairs };

template <DType type>
struct Pack {
  static constexpr int kBytes = kPack * size_of(type), kParts = std::max(size_of(type) / 2, 1);
  using Part =
      simd::Vec<std::conditional_t<is_compute(type), Storage<type>, uint32_t>, kBytes / kParts>;

  // Makes each part with `make(index)`.
  static Pack of(auto make) {
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      return Pack{make(I)...};
    }(std::make_integer_sequence<int, kParts>{});
  }

  Part parts[kParts];
};

template <DType type>
Pack<type> load(const char* tile, int64_t at) {
  using Part = typename Pack<type>::Part;
  const char* const first = tile + at * size_of(type);
  return Pack<type>::of([&](int i) { return simd::load<Part>(first + i * sizeof(Part)); });
}

template <DType type>
void store(char* tile, int64_t at, const Pack<type>& pack) {
  for (int i = 0; i < pack.kParts; ++i)
    simd::store(tile + at * size_of(type) + i * sizeof(pack.parts[0]), pack.parts[i]);
}

// A scalar, from its cell.
template <DType type>
Pack<type> spread(const char* cell) {
  const auto part = simd::load<typename Pack<type>::Part>(cell);
  return Pack<type>::of([&](int) { return part; });
}

template <DType type, class... Rest>
Pack<type> apply(auto functor, const Pack<type>& first, const Rest&... rest) {
  return Pack<type>::of([&](int i) { return functor(first.parts[i], rest.parts[i]...); });
}

// The high and the low halves of each float, in the order of memory.
template <Order order>
std::array<pairs::I16, 2> split(const Pack<DType::F32>& pack) {
  const auto [a, b] = pack.parts;
  if constexpr (order == Order::Pairs) {
    return pairs::split(a, b);
  } else {
    // A NaN in memory may have all of its payload in the low half.
    const auto halves = [](auto x) {
      return std::bit_cast<pairs::I16>(x == x ? x : simd::splat<simd::F32>(NAN));
    };
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      return std::array{simd::shuffle<2 * I + 1 ...>(halves(a), halves(b)),
                        simd::shuffle<2 * I...>(halves(a), halves(b))};
    }(std::make_integer_sequence<int, kPack>{});
  }
}

template <DType to, Order order = Order::Natural, DType from>
Pack<to> convert(const Pack<from>& pack) {
  using enum DType;
  if constexpr (from == to) {
    return pack;
  } else if constexpr (from == BF16 && to == F32 && order == Order::Pairs) {
    return {pairs::even(pack.parts[0]), pairs::odd(pack.parts[0])};
  } else if constexpr (from == BF16 && to == F32) {
    const auto halves = simd::halves(pack.parts[0]);
    return Pack<to>::of([&](int i) { return pairs::even(simd::load_uint16(&halves[i])); });
  } else if constexpr (from == F32 && to == BF16) {
    return {pairs::round(split<order>(pack))};
  } else if constexpr (from == I16 && to == I32) {
    const auto halves = simd::halves(pack.parts[0]);
    return Pack<to>::of([&](int i) { return simd::load_int16(&halves[i]); });
  } else if constexpr (from == I32 && to == I16) {
    return {simd::low_halves(pack.parts[0], pack.parts[1])};
#if defined(__AVX2__)
  } else if constexpr (from == I8 && to == I32) {
    const auto halves = simd::halves(pack.parts[0]);
    return Pack<to>::of([&](int i) { return simd::load_int8(&halves[i]); });
  } else if constexpr (from == I32 && to == I8) {
    return {simd::low_bytes(pack.parts[0], pack.parts[1])};
#endif
#if defined(__F16C__)
  } else if constexpr (from == F16 && to == F32) {
    const auto halves = simd::halves(pack.parts[0]);
    return Pack<to>::of([&](int i) { return simd::from_float16(halves[i]); });
  } else if constexpr (from == F32 && to == F16) {
    return {simd::to_float16(pack.parts[0], pack.parts[1])};
#endif
  } else {
    const auto elements = std::bit_cast<std::array<Storage<from>, kPack>>(pack);
    std::array<Storage<to>, kPack> results;
#pragma GCC unroll 1  // so that it is vectorised as a loop
    for (int i = 0; i < kPack; ++i) results[i] = formats::convert<Storage<to>>(elements[i]);
    return std::bit_cast<Pack<to>>(results);
  }
}

inline Pack<DType::F32> noise(const ops::Stream& stream, int64_t at) {
  return Pack<DType::F32>::of([&](int i) { return ops::noise(stream.words(at + i * kPack / 2)); });
}

template <DType to, Order order = Order::Natural>
Pack<to> dither(const Pack<DType::F32>& pack, const ops::Stream& stream, int64_t at) {
  const simd::U32 random = stream.halves(at);
  if constexpr (to == DType::BF16) {
    return {pairs::round(split<order>(pack), std::bit_cast<pairs::I16>(random))};
  } else {
    const auto halves = simd::halves(random);
    return convert<to>(Pack<DType::F32>::of([&](int i) {
      return ops::dither(pack.parts[i], simd::load_uint16(&halves[i]), Storage<to>{});
    }));
  }
}

}  // namespace foreach::kernels
