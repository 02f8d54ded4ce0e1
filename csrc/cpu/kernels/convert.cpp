// Kernels that widen a tile to a compute type, narrow it again, or copy it.
#include <utility>

#include "cpu/kernels/parts.h"
#include "ops/formats.h"
#include "ops/simd.h"

namespace foreach::kernels {
namespace {

using formats::Float16;

template <class From, class To>
void convert_block(const From* __restrict from, To* __restrict to) {
  for (int i = 0; i < kBlock; ++i) to[i] = formats::convert<To>(from[i]);
}

#if defined(__F16C__)
template <>
void convert_block(const Float16* from, float* to) {
  for (int i = 0; i < kBlock; i += 8) {
    simd::store(to + i, _mm256_cvtph_ps(simd::load<__m128i>(from + i)));
  }
}

template <>
void convert_block(const float* from, Float16* to) {
  for (int i = 0; i < kBlock; i += 8) {
    simd::store(to + i, _mm256_cvtps_ph(simd::load<__m256>(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
}
#endif

template <class From, class To>
void convert(const Instruction& ins, char* const* slots, Span span) {
  const auto* from = reinterpret_cast<const From*>(slots[ins.in[0]]);
  auto* to = reinterpret_cast<To*>(slots[ins.out]);
  if (span.count == 1) {  // a scalar's cell is too small for a block
    *to = formats::convert<To>(*from);
    return;
  }
  for (int64_t i = 0; i < span.count; i += kBlock) convert_block(from + i, to + i);
}

template <int kSize>
void copy(const Instruction& ins, char* const* slots, Span span) {
  const char* const from = slots[ins.in[0]];
  char* const to = slots[ins.out];
  if (!ins.streams) return void(std::memmove(to, from, span.count * kSize));
  for (int64_t at = 0; at < span.count * kSize; at += simd::kBytes)
    simd::store(to + at, simd::load_in_halves<simd::U32>(from + at), true);
}

template <DType from, DType to>
constexpr Kernel kernel_for() {
  if constexpr (from == to) {
    return copy<size_of(from)>;
  } else if constexpr (is_compute(from) || is_compute(to)) {
    return convert<formats::Storage<from>, formats::Storage<to>>;
  } else {
    return nullptr;
  }
}

}  // namespace

void add_conversions(KernelLibrary& library) {
  [&]<int... Pair>(std::integer_sequence<int, Pair...>) {
    ((library.convert[Pair / kDTypes][Pair % kDTypes] =
          kernel_for<DType(Pair / kDTypes), DType(Pair % kDTypes)>()),
     ...);
  }(std::make_integer_sequence<int, kDTypes * kDTypes>{});
}

}  // namespace foreach::kernels
