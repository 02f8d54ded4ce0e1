// A call: a graph and its arguments, however they arrived.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/SmallVector.h>

#include <bit>
#include <span>

#include "compiler/graph.h"
#include "core/prefetch.h"

namespace foreach {

// The tensors are borrowed. Whoever builds a call keeps them alive.
struct Argument {
  // The letters are those of the `forms` argument of foreach::fused.
  enum class Form : char {
    List = 'L',          // a tensor for each entry
    Number = 'N',        // a Python number for all entries
    Numbers = 'M',       // one for each entry
    Tensor = 'T',        // 0-d for all entries, or 1-D with a value for each
    NumberTensor = 'W',  // as Tensor, but it promotes like a Python number
  };

  Form form = Form::Number;
  c10::SmallVector<c10::TensorImpl*, 16> tensors;
  c10::SmallVector<c10::Scalar, 1> numbers;

  bool holds_numbers() const { return form == Form::Number || form == Form::Numbers; }
  c10::TensorImpl* tensor(size_t entry) const { return tensors[form == Form::List ? entry : 0]; }
  const c10::Scalar& number(size_t entry) const {
    return numbers[form == Form::Numbers ? entry : 0];
  }
};

using Arguments = c10::SmallVector<Argument, 4>;

struct Call {
  const Graph& graph;
  Arguments arguments;
  std::vector<c10::TensorImpl*> subclasses;  // those with a __torch_function__
  size_t entries = 0;                        // set by check_arguments
  std::shared_ptr<const Graph> owner;        // of `graph`, unless the caller keeps that

  // Whether the argument has a tensor of elements for each entry.
  bool is_swept(int argument) const {
    return arguments[argument].form == Argument::Form::List &&
           graph.parameters[argument].role != Graph::Parameter::Role::Scalar;
  }

  // The arguments whose tensors are blocks in this entry; see Note [Packed state].
  ArgumentSet packed(size_t entry) const {
    ArgumentSet found = 0;
    for (ArgumentSet left = graph.packable; left; left &= left - 1) {
      const int a = std::countr_zero(left);
      if (arguments[a].tensors[entry]->dtype() == c10::kByte) found |= only(a);
    }
    return found;
  }

  // Such as "other[3]".
  std::string label(int argument, size_t entry) const {
    return c10::str(graph.parameters[argument].name, "[", entry, "]");
  }
};

// A list for each output of the graph. A gathered result is a list of one.
using Results = std::vector<std::vector<at::TensorBase>>;

inline at::TensorBase own(c10::TensorImpl* tensor) {
  return at::TensorBase(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
}

// The object starts anywhere in a cache line, so its end may lie in one more.
inline void prefetch_fields(const auto* object) {
  prefetch(object, sizeof(*object));
  prefetch(reinterpret_cast<const char*>(object + 1) - 1);
}

// Checks the forms and lengths of the arguments, and counts the entries.
void check_arguments(Call& call);

// Whether autograd, in either mode, must see the call.
bool needs_autograd(const Call& call);
bool needs_autograd(std::span<c10::TensorImpl* const> tensors);

}  // namespace foreach
