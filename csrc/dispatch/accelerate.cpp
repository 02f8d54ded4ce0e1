// aten's list ops have only a composite kernel, so a CPU kernel can come and go beside it.
//
// Our ops accept more than aten's do. So the engine gets only calls that both are sure to accept
// with one meaning, and every other call goes to the composite kernel, to run or be refused there.
#include "dispatch/accelerate.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "compiler/dtypes.h"
#include "dispatch/unbox.h"
#include "plan/run.h"
#include "plan/tensors.h"
#include "routines/routine.h"

namespace foreach {
namespace {

using c10::DispatchKey;
using Form = Argument::Form;

// We read a scalar before anything is written, and aten reads it again for each entry.
bool writes_a_scalar(const Call& call) {
  if (call.graph.written.empty()) return false;
  const auto storage = [](const c10::TensorImpl* tensor) { return &storage_of(*tensor); };
  return std::ranges::any_of(call.arguments, [&](const Argument& scalar) {
    return scalar.form == Form::Tensor &&
           std::ranges::count(call.arguments[0].tensors, storage(scalar.tensors[0]), storage);
  });
}

// Plain floats of one dtype in each entry, and real numbers that this dtype holds.
bool is_ordinary(const Call& call, bool may_mix) {
  const Argument& lead = *std::ranges::find(call.arguments, Form::List, &Argument::form);
  double highest = INFINITY;
  for (const Argument& argument : call.arguments) {
    for (size_t e = 0; e < argument.tensors.size(); ++e) {
      const c10::TensorImpl& tensor = *argument.tensors[e];
      const auto dtype = native_dtype(tensor.dtype().toScalarType());
      if (!is_plain(tensor) || !dtype || !is_floating(*dtype) || size_of(*dtype) == 1) return false;
      if (argument.form == Form::List ? !may_mix && tensor.dtype() != lead.tensors[e]->dtype()
                                      : tensor.dim() != 0) {
        return false;
      }
      if (dtype != DType::F64)
        highest = std::min(highest, dtype == DType::F16 ? 65504 : 0x1.fep127);
    }
  }
  for (const Argument& argument : call.arguments) {
    for (const c10::Scalar& number : argument.numbers) {
      if (number.isComplex() || number.isBoolean() || number.isSymbolic()) return false;
      if (std::abs(number.toDouble()) > highest && std::isfinite(number.toDouble())) return false;
    }
  }
  return call.entries > 0 && !writes_a_scalar(call);
}

class AtenKernel final : public c10::OperatorKernel {
 public:
  AtenKernel(const Overload& overload, const c10::FunctionSchema& ours,
             const c10::FunctionSchema& theirs)
      : overload_(overload) {
    for (const c10::Argument& argument : ours.arguments()) {
      sources_.push_back(theirs.argumentIndexWithName(argument.name()).value_or(-1));
      defaults_.push_back(argument.default_value().value_or(c10::IValue()));
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    std::optional<Results> results = attempt(torch::jit::last(*stack, count));
    if (!results) return op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
    torch::jit::drop(*stack, count);
    for (std::vector<at::TensorBase>& output : *results)
      stack->emplace_back(box(std::move(output)));
  }

 private:
  std::optional<Results> attempt(c10::ArrayRef<c10::IValue> given) const {
    const std::vector<Field>& fields = fields_of(*overload_.op);
    c10::SmallVector<c10::IValue, 8> values;
    for (size_t f = 0; f < sources_.size(); ++f) {
      values.push_back(sources_[f] < 0 ? defaults_[f] : given[sources_[f]]);
      if (fields[f].name == "dtype" && !values[f].isNone()) return std::nullopt;
    }
    try {
      const Call call = unbox(overload_, values);
      if (is_ordinary(call, overload_.op->name == "copy")) return run(call);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
      // Nothing was written, and the composite kernel has its own words for what is wrong.
    }
    return std::nullopt;
  }

  const Overload& overload_;
  std::vector<int> sources_;  // for each of our arguments, aten's of that name or -1
  std::vector<c10::IValue> defaults_;
};

// aten::_foreach_mm, the one list op of aten's that is a routine here.
void multiply_matrices(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::vector<c10::TensorImpl*> operands[2];
  for (int side : {0, 1}) {
    for (const c10::IValue& value : torch::jit::peek(*stack, side, 2).toListRef())
      operands[side].push_back(value.unsafeToTensorImpl());
  }
  std::optional<std::vector<at::TensorBase>> products;
  if (!operands[0].empty() && operands[0].size() == operands[1].size()) {
    const RoutineCall::List lists[] = {{"self", operands[0]}, {"mat2", operands[1]}};
    products = RoutineCall("mm", lists, {}, {}, {}).run();
  }
  if (!products || !std::ranges::all_of(*products, &at::TensorBase::defined))
    return op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
  torch::jit::drop(*stack, 2);
  stack->emplace_back(box(std::move(*products)));
}

bool has_only_composite(const std::optional<c10::OperatorHandle>& op) {
  return op && !op->hasKernelForDispatchKey(DispatchKey::CPU) &&
         op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
}

}  // namespace

void set_accelerated(bool on) {
  static auto& library = *new std::optional<torch::Library>;  // it may outlive the dispatcher
  library.reset();
  if (!on) return;
  library.emplace(torch::Library::IMPL, "aten", DispatchKey::CPU, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const Overload& overload : overloads()) {
    // aten's out= overloads call its other ones, and its addcmul.Tensor refuses a 0-d tensor.
    const bool takes_vector = overload.name == "Tensor" && overload.op->operands == 3;
    if (overload.variant == Variant::Out || takes_vector) continue;
    const std::string qualified = overload.qualified_name(),
                      name = qualified.substr(0, qualified.find('.'));
    const auto theirs = dispatcher.findSchema({"aten::_foreach_" + name, overload.name});
    if (!has_only_composite(theirs)) continue;
    const auto ours = dispatcher.findSchema({"foreach::" + name, overload.name});
    library->impl(("_foreach_" + qualified).c_str(),
                  torch::CppFunction::makeFromBoxedFunctor(
                      std::make_unique<AtenKernel>(overload, ours->schema(), theirs->schema())));
  }
  if (has_only_composite(dispatcher.findSchema({"aten::_foreach_mm", ""})))
    library->impl("_foreach_mm", torch::CppFunction::makeFromBoxedFunction<multiply_matrices>());
}

}  // namespace foreach
