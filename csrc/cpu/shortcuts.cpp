// The direct bfloat16 kernels, and recipes.
#include "cpu/shortcuts.h"

#include <algorithm>
#include <map>

#include "cpu/library.h"
#include "ops/recipes.h"

namespace foreach {
namespace {

using Kind = Register::Kind;

bool converts(const Step& step, DType from, DType to) {
  return step.kernel == kernels().convert[index_of(from)][index_of(to)];
}

// Lets steps read and write bfloat16 ports themselves. Returns false unless all ports are such.
bool drop_bfloat16_conversions(std::vector<Step>& steps) {
  for (const Step& conversion : std::vector(steps)) {
    const bool loads = converts(conversion, DType::BF16, DType::F32);
    if (!loads && !converts(conversion, DType::F32, DType::BF16)) continue;
    const auto [port, tile] = loads ? std::pair(conversion.in[0], conversion.out)
                                    : std::pair(conversion.out, conversion.in[0]);
    if (port.kind != Kind::Port || tile.kind != Kind::Tile) return false;
    // A load that follows the store wants the rounded value, and a store needs an op to make it.
    const auto makes = [](Register r) {
      return [r](const Step& step) { return step.op && step.out == r; };
    };
    if (loads ? std::ranges::any_of(steps, makes(port)) : std::ranges::none_of(steps, makes(tile)))
      return false;
    std::erase_if(steps, [&](const Step& step) { return !step.op && step.out == conversion.out; });
    // An old value keeps a register apart from the new one, as it may be read after that is made.
    const Register direct{loads ? Kind::Loaded : Kind::Port, port.index, DType::BF16};
    for (Step& step : steps) {
      if (step.out == tile) step.out = direct;
      std::ranges::replace(step.in, tile, direct);
    }
  }
  return true;
}

// Binds the recipe's letters to registers, step by step.
std::optional<Step> match(const Recipe& recipe, const std::vector<Step>& steps, DType dtype) {
  if (std::ssize(steps) != recipe.step_count) return std::nullopt;
  std::map<char, Register> current;
  Step whole{.in = std::vector(recipe.tensor_count, Register{Kind::Tile})};
  for (int s = 0; s < recipe.step_count; ++s) {
    const Recipe::Step& wanted = recipe.steps[s];
    const Step& step = steps[s];
    if (step.kernel != kernels().ops[wanted.op].elementwise[index_of(DType::F32)] ||
        step.op != &kOps[wanted.op])
      return std::nullopt;
    for (int k = 0; k < wanted.arity; ++k) {
      const Register given = step.in[k];
      if ((wanted.in[k] == '$') != (given.kind == Kind::Cell)) return std::nullopt;
      if (wanted.in[k] == '$') {
        whole.in.push_back(given);
      } else if (!current.contains(wanted.in[k])) {
        const bool is_old = given.kind == (dtype == DType::BF16 ? Kind::Loaded : Kind::Port);
        const Register port{Kind::Port, given.index, dtype};
        if (!is_old || given.dtype != dtype || std::ranges::count(whole.in, port))
          return std::nullopt;
        current[wanted.in[k]] = given;
        whole.in[recipe.tensor_index(wanted.in[k])] = port;
      } else if (current[wanted.in[k]] != given) {
        return std::nullopt;
      }
    }
    current[wanted.out] = step.out;
  }
  for (int t = 0; t < recipe.tensor_count; ++t) {
    if (!recipe.writes(recipe.tensors[t])) continue;
    if (current[recipe.tensors[t]] != whole.in[t]) return std::nullopt;
    whole.also_writes.push_back(whole.in[t]);
  }
  const auto stores = [](const Step& step) { return step.out.kind != Kind::Tile; };
  if (std::ranges::count_if(steps, stores) != std::ssize(whole.also_writes)) return std::nullopt;
  whole.out = whole.also_writes[0];
  return whole;
}

std::optional<Step> direct_bfloat16(Step step) {
  if (!step.op || step.out.dtype != DType::BF16) return std::nullopt;
  const auto scalars =
      std::ranges::find_if(step.in, [](Register r) { return r.kind != Kind::Loaded; });
  const auto is_scalar = [](Register r) { return r.kind == Kind::Cell; };
  step.kernel = kernels().ops[index_of(*step.op)].bfloat16;
  if (!step.kernel || scalars == step.in.begin() || !std::all_of(scalars, step.in.end(), is_scalar))
    return std::nullopt;
  for (auto input = step.in.begin(); input != scalars; ++input) input->kind = Kind::Port;
  return step;
}

}  // namespace

std::optional<Step> as_one_kernel(std::vector<Step> steps) {
  constexpr size_t kMostSteps = 32;
  const size_t before = steps.size();
  if (before < 2 || before > kMostSteps || !drop_bfloat16_conversions(steps)) return std::nullopt;
  if (steps.size() == 1) return direct_bfloat16(steps[0]);
  const bool bfloat16 = steps.size() < before;
  for (size_t r = 0; r < kRecipes.size(); ++r) {
    if (std::optional<Step> step = match(kRecipes[r], steps, bfloat16 ? DType::BF16 : DType::F32)) {
      step->kernel = bfloat16 ? kernels().recipes[r].bfloat16 : kernels().recipes[r].float32;
      return step;
    }
  }
  return std::nullopt;
}

}  // namespace foreach
