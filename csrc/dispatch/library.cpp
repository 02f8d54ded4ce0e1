// Registers every overload with the dispatcher. One boxed kernel serves them all.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "dispatch/unbox.h"
#include "plan/host.h"
#include "plan/run.h"

namespace foreach {
namespace {

using c10::DispatchKey;

// Tracing turns a write into a fresh copy, which another argument on the same memory would not
// see. Such a call must be traced entry by entry.
bool entries_share_memory(const Call& call) {
  return !call.graph.written.empty() && std::ranges::any_of(find_sharing(call), &Sharing::across);
}

class BoxedKernel final : public c10::OperatorKernel {
 public:
  // A null overload stands for fused and fused_.
  BoxedKernel(const Overload* overload, DispatchKey key) : overload_(overload), key_(key) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    const auto values = torch::jit::last(*stack, schema.arguments().size());
    const Call call =
        overload_ ? unbox(*overload_, values) : unbox_fused(schema.returns().empty(), values);
    Results results;
    if (key_ == DispatchKey::CompositeExplicitAutograd || key_ == DispatchKey::Batched) {
      results = run(call);
    } else if (key_ != DispatchKey::Autograd || needs_autograd(call)) {
      results = differentiate(call);
    } else if (keys.has(DispatchKey::Python) && entries_share_memory(call)) {
      results = Host::instance->run_whole("one_by_one", call, {});
    } else {
      const at::AutoDispatchBelowAutograd below;
      return op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    torch::jit::drop(*stack, values.size());
    if (!schema.returns().empty()) push(std::move(results), *stack);
  }

 private:
  void push(Results results, torch::jit::Stack& stack) const {
    if (overload_ && overload_->op->family == "Total") {
      stack.emplace_back(at::Tensor(std::move(results[0][0])));
      return;
    }
    // fused returns all of its outputs as one list.
    for (; !overload_ && results.size() > 1; results.pop_back()) {
      std::ranges::move(results.back(), std::back_inserter(results.end()[-2]));
    }
    for (std::vector<at::TensorBase>& output : results) stack.emplace_back(box(std::move(output)));
  }

  const Overload* overload_;
  DispatchKey key_;
};

void define(torch::Library& library, const std::string& schema, const Overload* overload) {
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  const std::string name = schema.substr(0, schema.find('('));
  // The composite kernel serves every backend. It is the fake kernel too, as the engine hands
  // meta tensors to PyTorch's own ops.
  for (DispatchKey key : {DispatchKey::CompositeExplicitAutograd, DispatchKey::Autograd,
                          DispatchKey::Batched, DispatchKey::FuncTorchDynamicLayerFrontMode}) {
    auto kernel =
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(overload, key));
    library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
  }
  // The planner deals with lazy bits entry by entry. PyTorch's fallbacks refuse mutable lists.
  for (DispatchKey key : {DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor}) {
    library.impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

}  // namespace

TORCH_LIBRARY(foreach, library) {
  for (const Overload& overload : overloads()) define(library, overload.schema(), &overload);

  // Any graph; see Note [Graph text]. `forms` has a letter of Argument::Form for each of its
  // arguments, whose tensors and numbers follow each other in the lists. So do the outputs.
  const std::string common =
      "(str program, str forms, int entries, Tensor[] tensors, Scalar[] numbers";
  define(library, "fused" + common + ") -> Tensor[]", nullptr);
  define(library, "fused_" + common + ", Tensor(a!)[] written) -> ()", nullptr);
}

}  // namespace foreach
