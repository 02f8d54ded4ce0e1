// Checks on a call as a whole.
#include "plan/call.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/forward_grad.h>

#include <algorithm>

#include "core/errors.h"

namespace foreach {

using Form = Argument::Form;
using Role = Graph::Parameter::Role;

void check_arguments(Call& call) {
  const Graph& graph = call.graph;
  if (call.arguments.size() != graph.parameters.size()) {
    fail<c10::TypeError>(graph.name, "takes ", graph.parameters.size(), " arguments, not ",
                         call.arguments.size());
  }
  const std::string* first_list = nullptr;
  for (size_t a = 0; a < call.arguments.size(); ++a) {
    const Graph::Parameter& parameter = graph.parameters[a];
    const bool may_be_scalar = parameter.role == Role::Operand || parameter.role == Role::Scalar;
    if (call.arguments[a].form != Form::List) {
      if (may_be_scalar && !parameter.written) continue;
      fail<c10::TypeError>(graph.name, parameter.name, " must be a list of tensors, not ",
                           call.arguments[a].holds_numbers() ? "numbers" : "one tensor");
    }
    if (!first_list && parameter.role != Role::Scalar) {
      first_list = &parameter.name;
      call.entries = call.arguments[a].tensors.size();
    }
  }
  if (!first_list) fail<c10::TypeError>(graph.name, "needs at least one list of tensors");

  for (size_t a = 0; a < call.arguments.size(); ++a) {
    const Argument& argument = call.arguments[a];
    const Graph::Parameter& parameter = graph.parameters[a];
    const auto none = std::find(argument.tensors.begin(), argument.tensors.end(),
                                c10::UndefinedTensorImpl::singleton());
    if (none != argument.tensors.end()) {
      fail<c10::TypeError>(graph.name, call.label(a, none - argument.tensors.begin()),
                           " must be a tensor, not None");
    }
    const bool lists_scalars = parameter.role == Role::Scalar && argument.form == Form::List;
    for (size_t e = 0; lists_scalars && e < argument.tensors.size(); ++e) {
      if (argument.tensors[e]->dim() != 0) {
        fail(graph.name, call.label(a, e), " must be a number or a 0-d tensor, and has ",
             argument.tensors[e]->dim(), " dimensions");
      }
    }
    size_t length = argument.form == Form::List ? argument.tensors.size() : argument.numbers.size();
    if (argument.form == Form::Number) continue;
    if (argument.form == Form::Tensor || argument.form == Form::NumberTensor) {
      const c10::TensorImpl& tensor = *argument.tensors[0];
      if (tensor.dim() == 0) continue;
      if (tensor.dim() > 1) {
        fail(graph.name, parameter.name, " has ", tensor.dim(),
             " dimensions; a tensor of scalars is 0-d, or 1-D with a value for each entry");
      }
      length = tensor.sym_size(0).guard_int(__FILE__, __LINE__);
    }
    if (graph.gather == Graph::Gather::Total && parameter.role == Role::Scalar) {
      fail<c10::TypeError>(graph.name, parameter.name, " must be one number for the whole list");
    }
    if (length != call.entries) {
      fail(graph.name, parameter.name, " has ", length, " entries, but ", *first_list, " has ",
           call.entries);
    }
  }
}

bool needs_autograd(std::span<c10::TensorImpl* const> tensors) {
  const bool backward = c10::GradMode::is_enabled();
  const bool forward = torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
  if (!backward && !forward) return false;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (i + 16 < tensors.size()) prefetch(tensors[i + 16]);
    c10::TensorImpl* tensor = tensors[i];
    if (!tensor->autograd_meta()) continue;
    if (backward && tensor->requires_grad()) return true;
    if (forward && at::Tensor(own(tensor))._fw_grad(0).defined()) return true;
  }
  return false;
}

bool needs_autograd(const Call& call) {
  return std::ranges::any_of(call.graph.used, [&](int a) {
    return !call.arguments[a].tensors.empty() && needs_autograd(call.arguments[a].tensors);
  });
}

}  // namespace foreach
