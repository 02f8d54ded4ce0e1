// Compiles each recipe into one loop, for float32 and for bfloat16 tensors.
#include "ops/recipes.h"

#include <utility>

#include "core/prefetch.h"
#include "cpu/kernels/functors.h"
#include "cpu/kernels/pairs.h"
#include "cpu/kernels/parts.h"

namespace foreach::kernels {
namespace {

using simd::F32, simd::U32;

// Calls `body<0>()` up to `body<kCount - 1>()`.
template <int kCount>
void unrolled(auto body) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (body.template operator()<I>(), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

template <int kIndex>
class Cooked {
 public:
  template <bool kBFloat16>
  [[gnu::flatten]] static void run(const Instruction& ins, char* const* slots, Span span) {
    char* data[kTensors];
    F32 scalars[recipe.scalar_count];
    unrolled<kTensors>([&]<int t> { data[t] = slots[ins.in[t]]; });
    unrolled<recipe.scalar_count>(
        [&]<int s> { scalars[s] = simd::load<F32>(slots[ins.in[kTensors + s]]); });

    for (int64_t at = 0; at < span.count * (kBFloat16 ? 2 : 4); at += simd::kBytes) {
      F32 first[kTensors + 1], second[kTensors + 1];
      unrolled<kTensors>([&]<int t> {
        // Square roots and divisions fill the queue that would otherwise run ahead to the misses.
        prefetch(data[t] + at + 512);
        const U32 bits = (kBFloat16 ? simd::load<U32> : simd::load_in_halves<U32>)(data[t] + at);
        first[t] = kBFloat16 ? pairs::even(bits) : std::bit_cast<F32>(bits);
        second[t] = pairs::odd(bits);
      });
      compute(first, scalars);
      if constexpr (kBFloat16) compute(second, scalars);
      unrolled<kTensors>([&]<int t> {
        if constexpr (recipe.writes(recipe.tensors[t])) {
          simd::store(data[t] + at,
                      kBFloat16 ? pairs::join(first[t], second[t]) : std::bit_cast<U32>(first[t]));
        }
      });
    }
  }

 private:
  static constexpr const Recipe& recipe = kRecipes[kIndex];
  static constexpr int kTensors = recipe.tensor_count;

  // Where a letter's value is held. A recipe has one temporary, which comes last.
  static consteval int place(char name) {
    return recipe.tensor_index(name) < 0 ? kTensors : recipe.tensor_index(name);
  }

  static consteval int scalars_before(int step, int input) {
    int count = 0;
    for (int s = 0; s <= step; ++s) {
      for (int k = 0; k < (s < step ? recipe.steps[s].arity : input); ++k)
        count += recipe.steps[s].in[k] == '$';
    }
    return count;
  }

  template <int kStep, int kInput>
  static F32 input(const F32* values, const F32* scalars) {
    constexpr char name = recipe.steps[kStep].in[kInput];
    return name == '$' ? scalars[scalars_before(kStep, kInput)] : values[place(name)];
  }

  template <int kStep, int... Input>
  static void step(F32* values, const F32* scalars, std::integer_sequence<int, Input...>) {
    values[place(recipe.steps[kStep].out)] =
        Functor<recipe.steps[kStep].op>{}(input<kStep, Input>(values, scalars)...);
  }

  static void compute(F32* values, const F32* scalars) {
    unrolled<recipe.step_count>([&]<int s> {
      step<s>(values, scalars, std::make_integer_sequence<int, recipe.steps[s].arity>{});
    });
  }
};

}  // namespace

void add_recipes(KernelLibrary& library) {
  static_assert(kRecipes.size() <= kMaxRecipes);
  unrolled<kRecipes.size()>([&]<int r> {
    static_assert(kRecipes[r].tensor_count + kRecipes[r].scalar_count <= kMaxInputs);
    library.recipes[r] = {Cooked<r>::template run<false>, Cooked<r>::template run<true>};
  });
}

}  // namespace foreach::kernels
