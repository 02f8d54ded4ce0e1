// Sorts the entries that the CPU kernels hand over into batches of like ones.
#pragma once

#include <c10/util/FunctionRef.h>

#include "plan/planner.h"

namespace foreach {

// Entries whose arguments have the same classes, devices and dtypes, and the same kind of layout.
struct Batch {
  enum class Layout {
    Dense,      // an entry's tensors have one shape and one order, and no gaps
    Strided,    // they have one shape
    Broadcast,  // they are plain memory, on some device
    Opaque,     // only PyTorch's own ops know how to read them, or in which order
  };

  std::vector<size_t> entries;
  Layout layout;
  const Program* program;  // null if a dtype has no kernels
};

using ClassOf = c10::function_ref<const void*(c10::TensorImpl*)>;

std::vector<Batch> batches_of(const Call& call, const PlannedCall& planned, const Turn& turn,
                              ClassOf class_of);

}  // namespace foreach
