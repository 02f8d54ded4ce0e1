// The loop around an elementwise functor, instantiated for every row of the op table.
#include <algorithm>
#include <cfenv>
#include <utility>
#include <vector>

#include "cpu/kernels/functors.h"
#include "cpu/kernels/pairs.h"
#include "cpu/kernels/parts.h"

namespace foreach::kernels {
namespace {

using simd::F32, simd::U32;

// Note [Shortcuts]
// A functor may have a static `shortcut<T>` that computes a whole tile some faster way, and
// returns whether it did.
template <class F, class T>
concept HasShortcut = requires { F::template shortcut<T>(Instruction{}, nullptr, Span{}); };

template <int kCount>
using Indices = std::make_integer_sequence<int, kCount>;

// The first inputs are read from their tiles, and the rest are scalars, read once. With `kMixed`
// the first may be scalars too: such an input is read at the same place every time.
template <class F, class T, bool kMixed, int... Tile, int... Scalar>
void loop(const Instruction& ins, char* const* slots, Span span,
          std::integer_sequence<int, Tile...>, std::integer_sequence<int, Scalar...>) {
  using V = simd::Vec<T>;
  const char* const tiles[] = {slots[ins.in[Tile]]...};
  const int64_t moves[] = {kMixed && ins.is_scalar(Tile) ? 0 : -1 ...};
  [[maybe_unused]] const V scalars[] = {simd::load<V>(slots[ins.in[sizeof...(Tile) + Scalar]])...,
                                        V{}};
  char* const out = slots[ins.out];
  const int64_t bytes = span.count * sizeof(T);
  const bool streams = ins.streams;
  const auto compute = [&](int64_t at) {
    return F{}(simd::load_in_halves<V>(tiles[Tile] + (at & moves[Tile]))..., scalars[Scalar]...);
  };
  if constexpr (std::is_same_v<T, float>) {
    // Two vectors that the compiler may interleave hide a long formula's latency.
    static_assert(kBlock % (2 * simd::kLanes<V>) == 0);  // see Note [Whole blocks]
    for (int64_t at = 0; at < bytes; at += 2 * sizeof(V)) {
      const V first = compute(at), second = compute(at + sizeof(V));
      simd::store(out + at, first, streams), simd::store(out + at + sizeof(V), second, streams);
    }
  } else {
    for (int64_t at = 0; at < bytes; at += sizeof(V)) simd::store(out + at, compute(at), streams);
  }
}

template <class F, bool kExact, int... Tile, int... Scalar>
void loop_bfloat16(const Instruction& ins, char* const* slots, Span span,
                   std::integer_sequence<int, Tile...>, std::integer_sequence<int, Scalar...>) {
  const char* const tiles[] = {slots[ins.in[Tile]]...};
  [[maybe_unused]] const F32 scalars[] = {
      simd::load<F32>(slots[ins.in[sizeof...(Tile) + Scalar]])..., F32{}};
  char* const out = slots[ins.out];
  const bool streams = ins.streams;
  // An op that never rounds makes bfloat16 values of bfloat16 values. A scalar need not be one.
  constexpr auto join = kExact && sizeof...(Scalar) == 0 ? pairs::pack : pairs::join;
  for (int64_t at = 0; at < span.count * 2; at += sizeof(U32)) {
    const U32 bits[] = {simd::load_in_halves<U32>(tiles[Tile] + at)...};
    simd::store(out + at,
                join(F{}(pairs::even(bits[Tile])..., scalars[Scalar]...),
                     F{}(pairs::odd(bits[Tile])..., scalars[Scalar]...)),
                streams);
  }
}

// Four elements for each load and store. Gather instructions are no faster, and often slower.
void look_up(const uint16_t* table, const char* in, char* out, int64_t count) {
  for (int64_t at = 0; at < count * 2; at += 8) {
    const auto codes = simd::load<uint64_t>(in + at);
    uint64_t results = 0;
    for (int bit = 0; bit < 64; bit += 16)
      results |= uint64_t{table[uint16_t(codes >> bit)]} << bit;
    simd::store(out + at, results);
  }
}

template <int kIndex>
struct Kernels {
  using F = Functor<kIndex>;
  static constexpr const Op& op = kOps[kIndex];
  static constexpr int kInputs = op.operands + op.parameters;
  static constexpr bool kCheap = op.is_inline();

  // Calls `body` with the indices of the tiles and of the scalars, if all tiles come first.
  template <int kTiles>
  static bool with_tiles_first(const Instruction& ins, auto body) {
    if constexpr (kTiles == 0) {
      return false;
    } else {
      if (ins.scalars != (1u << kInputs) - (1u << kTiles))
        return with_tiles_first<kTiles - 1>(ins, body);
      body(Indices<kTiles>{}, Indices<kInputs - kTiles>{});
      return true;
    }
  }

  template <class T>
  [[gnu::flatten]] static void native(const Instruction& ins, char* const* slots, Span span) {
    if constexpr (HasShortcut<F, T>) {
      if (F::template shortcut<T>(ins, slots, span)) return;
    }
    // One loop serves every mix of tiles and scalars. Only where its bookkeeping would show do the
    // usual mixes get loops of their own.
    if constexpr (kCheap && std::is_same_v<T, float>) {
      if (with_tiles_first<op.operands>(
              ins, [&](auto... inputs) { loop<F, T, false>(ins, slots, span, inputs...); }))
        return;
    }
    loop<F, T, true>(ins, slots, span, Indices<op.operands>{}, Indices<op.parameters>{});
  }

  // The scheduler chooses it only when all tiles come first.
  [[gnu::flatten]] static void bfloat16(const Instruction& ins, char* const* slots, Span span) {
    with_tiles_first<op.operands>(ins, [&](auto... inputs) {
      loop_bfloat16<F, op.accuracy.ulps == 0>(ins, slots, span, inputs...);
    });
  }

  // bfloat16 has so few values that a costly function of one is best looked up. The table is made
  // on first use, by the float32 kernel, for a parameter of 1 if the op has one.
  static std::vector<uint16_t> tabulate() {
    std::vector<float> values(1 << 16);
    for (size_t code = 0; code < values.size(); ++code)
      values[code] = formats::BFloat16{uint16_t(code)}.widen();
    F32 one = simd::splat<F32>(1);
    char* slots[] = {reinterpret_cast<char*>(values.data()), reinterpret_cast<char*>(&one)};
    std::fenv_t callers;  // which may flush subnormals, and must not do so for good
    std::fegetenv(&callers);
    std::fesetenv(FE_DFL_ENV);
    native<float>({.out = 0, .in = {0, 1}, .scalars = op.parameters << 1}, slots, {0, 1 << 16});
    std::fesetenv(&callers);
    std::vector<uint16_t> table(values.size());
    std::ranges::transform(values, table.begin(),
                           [](float y) { return formats::BFloat16::narrow(y).code; });
    return table;
  }

  static void looked_up(const Instruction& ins, char* const* slots, Span span) {
    if constexpr (op.parameters == 1) {
      if (simd::load<float>(slots[ins.in[1]]) != 1) return bfloat16(ins, slots, span);
    }
    static const std::vector<uint16_t> table = tabulate();
    look_up(table.data(), slots[ins.in[0]], slots[ins.out], span.count);
  }

  template <DType type>
  static void add_type(OpKernels& kernels) {
    if constexpr (computes_in(op, type) && !op.has(kDraws)) {
      kernels.elementwise[index_of(type)] = native<formats::Storage<type>>;
    }
  }

  static void add_to(KernelLibrary& library) {
    OpKernels& kernels = library.ops[kIndex];
    add_type<DType::F32>(kernels);
    add_type<DType::F64>(kernels);
    add_type<DType::I32>(kernels);
    add_type<DType::I64>(kernels);
    constexpr bool kGivesFloats =
        op.typing == Typing::Same || op.typing == Typing::Float || op.typing == Typing::Counting;
    if constexpr (kGivesFloats && computes_in(op, DType::F32)) {
      if constexpr (kCheap) {
        kernels.bfloat16 = bfloat16;
      } else if constexpr (op.operands == 1 && op.parameters <= 1) {
        kernels.bfloat16 = looked_up;
      }
    }
  }
};

}  // namespace

void add_elementwise(KernelLibrary& library) {
  static_assert(std::size(kOps) <= kMaxOps);
#define ELEMENTWISE(name, ...) Kernels<op_index(#name)>::add_to(library);
#define REDUCTION(...)
#define COMPOSED(...)
#include "ops/table.def"
}

}  // namespace foreach::kernels
