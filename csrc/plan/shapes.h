// Broadcasting, and the shapes of an entry's results.
#pragma once

#include <c10/util/DimVector.h>

#include "plan/call.h"

namespace foreach {

struct EntryShape {
  c10::DimVector sizes;          // that the program sweeps over
  const char* reason = nullptr;  // why no one sweep serves, if none does
};

// Raises if the entry's tensors do not broadcast, or a result does not fit its destination.
// Results that come from the `lone` arguments alone need no sweep.
EntryShape entry_shape(const Call& call, size_t entry, ArgumentSet lone = 0);

// Which dimensions a graph with `dims` reduces, as bits.
uint64_t reduced_dims(const Call& call, size_t entry, int64_t rank);

// Raises if a reduction that has no identity is given no elements.
void check_empty_reduction(const Call& call, size_t entry);

}  // namespace foreach
