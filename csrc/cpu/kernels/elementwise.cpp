// The loop around an elementwise functor, instantiated for every row of the op table.
#include <utility>

#include "cpu/kernels/parts.h"
#include "ops/activation.h"
#include "ops/formats.h"
#include "ops/logic.h"
#include "ops/op.h"

namespace foreach::kernels {
namespace {

using simd::F32, simd::U32;

// An operand that is a tile or a scalar. One loop serves both, as a scalar just does not advance.
struct Stream {
  const char* at;
  int64_t step;

  Stream(const Instruction& ins, char* const* slots, int k)
      : at(slots[ins.in[k]]), step(ins.is_scalar(k) ? 0 : simd::kBytes) {}

  template <class V>
  V next() {
    return simd::load<V>(std::exchange(at, at + step));
  }
};

// Note [Shortcuts]
// A functor may have a static `shortcut<T>` that computes a whole tile some faster way, and
// returns whether it did.
template <class Functor, class T>
concept HasShortcut = requires { Functor::template shortcut<T>(Instruction{}, nullptr, Span{}); };

template <class Functor, class T, int... Operand, int... Parameter>
[[gnu::always_inline]] inline void loop(const Instruction& ins, char* const* slots, Span span,
                                        std::integer_sequence<int, Operand...>,
                                        std::integer_sequence<int, Parameter...>) {
  using V = simd::Vec<T>;
  Stream operands[] = {{ins, slots, Operand}...};
  [[maybe_unused]] const V parameters[] = {
      simd::load<V>(slots[ins.in[sizeof...(Operand) + Parameter]])..., V{}};
  char* out = slots[ins.out];
  const char* const end = out + span.count * sizeof(T);
#pragma GCC unroll 2
  for (; out < end; out += sizeof(V)) {
    simd::store(out, Functor{}(operands[Operand].template next<V>()..., parameters[Parameter]...));
  }
}

// A vector of bfloat16 is two of float32: the even elements shifted up, and the odd ones masked.
// That takes no shuffle. For a scalar, which is float32 already, the shift and mask do nothing.
template <class Functor, int... Operand, int... Parameter>
[[gnu::always_inline]] inline void loop_bfloat16(const Instruction& ins, char* const* slots,
                                                 Span span, std::integer_sequence<int, Operand...>,
                                                 std::integer_sequence<int, Parameter...>) {
  constexpr uint32_t kHigh = 0xffff0000;
  Stream operands[] = {{ins, slots, Operand}...};
  const U32 shifts[] = {simd::splat<U32>(ins.is_scalar(Operand) ? 0 : 16)...};
  const U32 masks[] = {simd::splat<U32>(ins.is_scalar(Operand) ? ~0u : kHigh)...};
  [[maybe_unused]] const F32 parameters[] = {
      simd::load<F32>(slots[ins.in[sizeof...(Operand) + Parameter]])..., F32{}};
  const auto apply = [&](auto... bits) {
    const F32 result = Functor{}(std::bit_cast<F32>(bits)..., parameters[Parameter]...);
    return formats::BFloat16::round_high<U32>(result);
  };
  char* out = slots[ins.out];
  for (const char* const end = out + span.count * 2; out < end; out += sizeof(U32)) {
    const U32 pairs[] = {operands[Operand].template next<U32>()...};
    const U32 even = apply((pairs[Operand] << shifts[Operand])...);
    const U32 odd = apply((pairs[Operand] & masks[Operand])...);
    simd::store(out, (even >> 16) | (odd & kHigh));
  }
}

template <class Functor, int kIndex>
struct Kernels {
  static constexpr const Op& op = kOps[kIndex];
  static constexpr std::make_integer_sequence<int, op.operands> operands{};
  static constexpr std::make_integer_sequence<int, op.parameters> parameters{};

  template <class T>
  [[gnu::flatten]] static void native(const Instruction& ins, char* const* slots, Span span) {
    if constexpr (HasShortcut<Functor, T>) {
      if (Functor::template shortcut<T>(ins, slots, span)) return;
    }
    loop<Functor, T>(ins, slots, span, operands, parameters);
  }

  [[gnu::flatten]] static void bfloat16(const Instruction& ins, char* const* slots, Span span) {
    loop_bfloat16<Functor>(ins, slots, span, operands, parameters);
  }

  template <DType type>
  static void add_type(OpKernels& kernels) {
    if constexpr (computes_in(op, type)) {
      kernels.elementwise[index_of(type)] = native<formats::Storage<type>>;
    }
  }

  static void add_to(KernelLibrary& library) {
    OpKernels& kernels = library.ops[kIndex];
    add_type<DType::F32>(kernels);
    add_type<DType::F64>(kernels);
    add_type<DType::I32>(kernels);
    add_type<DType::I64>(kernels);
    // Beside a costly function, separate conversion loops lose nothing.
    constexpr bool kCheap = op.cost <= 5;
    constexpr bool kGivesFloats =
        op.typing == Typing::Same || op.typing == Typing::Float || op.typing == Typing::Counting;
    if constexpr (kCheap && kGivesFloats && computes_in(op, DType::F32)) {
      kernels.bfloat16 = bfloat16;
    }
  }
};

}  // namespace

void add_elementwise(KernelLibrary& library) {
  static_assert(std::size(kOps) <= kMaxOps);
#define ELEMENTWISE(name, ...) \
  Kernels<std::remove_const_t<decltype(ops::name)>, op_index(#name)>::add_to(library);
#define REDUCTION(...)
#define COMPOSED(...)
#include "ops/table.def"
}

}  // namespace foreach::kernels
