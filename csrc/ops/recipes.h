// Recipes: whole passes that are hot enough to be compiled ahead of time as one loop.
//
// A pass whose steps are exactly those of a recipe runs as that one kernel, with its values in
// registers, not tiles. The kernel is made of the same functors, so no bit of the result changes.
// The steps below are what the rules in torch_foreach/optim lower to, and a test holds them to it.
#pragma once

#include <array>

#include "ops/op.h"

namespace foreach {

// Its text is steps such as "v=addcmul v g g $". A letter that is read before it is set is a
// tensor, and is written back if it is also set and upper case. Each `$` is a further scalar.
struct Recipe {
  struct Step {
    int op;
    char out;
    int arity;
    char in[4];
  };

  Step steps[12] = {};
  int step_count = 0;
  char tensors[6] = {};  // the kernel's first inputs; the scalars follow in order of use
  int tensor_count = 0;
  int scalar_count = 0;

  constexpr Recipe() = default;
  constexpr Recipe(std::initializer_list<std::string_view> parts) {
    for (std::string_view text : parts) {
      while (!text.empty()) {
        const size_t end = std::min(text.find(';'), text.size());
        add(text.substr(0, end));
        text.remove_prefix(std::min(end + 2, text.size()));
      }
    }
  }

  constexpr int tensor_index(char name) const {
    int index = tensor_count - 1;
    while (index >= 0 && tensors[index] != name) --index;
    return index;
  }
  constexpr bool writes(char name) const { return name >= 'A' && name <= 'Z'; }

 private:
  constexpr void add(std::string_view text) {
    size_t at = text.find(' ');
    Step step{op_index(text.substr(2, at - 2)), text[0]};
    for (; at < text.size(); at += 2) {
      const char name = step.in[step.arity++] = text[at + 1];
      bool known = name == '$' || tensor_index(name) >= 0;
      for (int s = 0; s < step_count; ++s) known |= steps[s].out == name;
      if (!known) tensors[tensor_count++] = name;
      scalar_count += name == '$';
    }
    steps[step_count++] = step;
  }
};

inline constexpr auto kRecipes = [] {
  std::array<Recipe, 24> recipes;
  int count = 0;
  const std::string_view moments = "M=lerp M g $; V=mul V $; V=addcmul V g g $";
  const std::string_view root = "t=sqrt V; t=add t $ $", descent = "P=addcdiv P M t $";
  for (std::string_view clip : {"", "g=mul g $"}) {
    for (std::string_view decay : {"", "P=mul P $"}) {
      for (std::string_view ema :
           {"", "t=lerp E P $; E=isfinite t; E=where E t P"}) {  // Adam and AdamW
        recipes[count++] = {clip, decay, moments, root, descent, ema};
      }
    }
  }
  recipes[count++] = {"g=add g P $", moments, root, descent};    // Adam with an L2 term
  recipes[count++] = {moments, root, "t=where $ t $", descent};  // RAdam
  recipes[count++] = {moments, "g=mul g $; g=add g M $", root, "P=addcdiv P g t $"};  // NAdam
  // LAMB's second pass
  recipes[count++] = {moments, "g=mul M $", root, "t=div g t; t=add t P $; P=sub P t $"};
  for (std::string_view decay : {"", "g=add g P $"}) {  // SGD
    recipes[count++] = {decay, "M=mul M $; M=add M g $; P=sub P M $"};
    recipes[count++] = {decay, "M=mul M $; M=add M g $; t=add g M $; P=sub P t $"};
  }
  recipes[count++] = {"g=add g P $; P=sub P g $"};
  for (std::string_view decay : {"", "g=add g P $"}) {  // Adagrad
    recipes[count++] = {decay, "V=addcmul V g g $", root, "P=addcdiv P g t $"};
  }
  for (std::string_view decay : {"", "P=mul P $"}) {  // Lion
    recipes[count++] = {decay, "t=lerp g M $; t=sign t; P=sub P t $; M=lerp M g $"};
  }
  recipes[count++] = {"V=mul V $; V=addcmul V g g $", root, "t=div g t; P=sub P t $"};  // RMSprop
  recipes[count++] = {"M=lerp M g $; U=mul U $; t=abs g; t=add t $ $",                  // Adamax
                      "U=clamp_min U t; P=addcdiv P M U $"};
  recipes[count++] = {"P=mul P $; P=sub P g $; A=lerp A P $"};  // ASGD
  return recipes;
}();

}  // namespace foreach
