// Each entry joins the first batch whose first entry is like it.
#include "plan/batches.h"

#include <algorithm>

#include "plan/layout.h"
#include "plan/tensors.h"

namespace foreach {
namespace {

Batch::Layout layout_of(const Call& call, size_t entry) {
  c10::SmallVector<c10::TensorImpl*, 8> swept;
  const ArgumentSet packed = call.packed(entry);
  for (int a : call.graph.used) {
    if (!call.is_swept(a)) continue;
    c10::TensorImpl& tensor = *call.arguments[a].tensors[entry];
    if (!(packed & only(a))) swept.push_back(&tensor);
    if (!is_memory(tensor) || !holds_its_elements(tensor)) return Batch::Layout::Opaque;
  }
  if (swept.empty()) return Batch::Layout::Opaque;
  if (swept[0]->numel() > 0 && are_dense_alike(swept, packed != 0)) return Batch::Layout::Dense;
  const auto has_shape = [&](const auto* tensor) { return tensor->sizes() == swept[0]->sizes(); };
  return std::ranges::all_of(swept, has_shape) ? Batch::Layout::Strided : Batch::Layout::Broadcast;
}

bool are_alike(const Call& call, size_t first, size_t second, ClassOf class_of) {
  return std::ranges::all_of(call.graph.used, [&](int a) {
    const Argument& argument = call.arguments[a];
    if (argument.holds_numbers())
      return argument.number(first).type() == argument.number(second).type();
    c10::TensorImpl *x = argument.tensor(first), *y = argument.tensor(second);
    const bool may_differ = x != y && (x->is_python_dispatch() || !call.subclasses.empty());
    return x->key_set() == y->key_set() && x->dtype() == y->dtype() && x->device() == y->device() &&
           (!may_differ || class_of(x) == class_of(y));
  });
}

}  // namespace

std::vector<Batch> batches_of(const Call& call, const PlannedCall& planned, const Turn& turn,
                              ClassOf class_of) {
  std::vector<Batch> batches;
  for (const HandedEntry& handed : turn.handed) {
    const bool is_aliased = planned.sharing_of(handed.entry).within;
    const Batch::Layout layout = is_aliased ? Batch::Layout::Opaque : layout_of(call, handed.entry);
    auto batch = std::ranges::find_if(batches, [&](const Batch& other) {
      return other.program == handed.program && other.layout == layout &&
             are_alike(call, other.entries[0], handed.entry, class_of);
    });
    if (batch == batches.end()) batch = batches.insert(batch, {{}, layout, handed.program});
    batch->entries.push_back(handed.entry);
  }
  return batches;
}

}  // namespace foreach
