// Kernels that widen a tile to a compute type, narrow it again, or copy it.
#include <utility>

#include "cpu/kernels/packs.h"
#include "cpu/kernels/parts.h"

namespace foreach::kernels {
namespace {

template <DType from, DType to>
[[gnu::flatten]] void convert_tile(const Instruction& ins, char* const* slots, Span span) {
  char *const in = slots[ins.in[0]], *const out = slots[ins.out];
  if (span.count == 1)  // a scalar's cell is too small for a pack
    return simd::store(out, formats::convert<Storage<to>>(simd::load<Storage<from>>(in)));
  for (int64_t at = 0; at < span.count; at += kPack)
    store(out, at, convert<to>(load<from>(in, at)));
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
    return convert_tile<from, to>;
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
