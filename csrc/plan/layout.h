// Memory layout: the order in which an entry is walked, and the strides of fresh outputs.
#pragma once

#include <c10/util/DimVector.h>

#include <span>

#include "core/plan.h"
#include "plan/call.h"

namespace foreach {

using Tensors = std::span<c10::TensorImpl* const>;

// Whether the tensors have one shape and fill their memory in one order, with no gaps.
bool are_dense_alike(Tensors tensors, bool row_major);

// The strides that PyTorch gives the result of an elementwise op on these inputs.
c10::DimVector result_strides(Tensors inputs);

// Empty strides mean contiguous.
at::TensorBase allocate(c10::IntArrayRef sizes, c10::IntArrayRef strides, DType dtype);

// A port's strides in bytes, one for each dimension of the walk.
struct Strides {
  int size;  // of an element
  c10::DimVector bytes;
};

// Those of a tensor that is broadcast to this many dimensions.
Strides strides_of(const c10::TensorImpl& tensor, int64_t rank);

struct WalkOrder {
  uint64_t reduced = ~uint64_t{0};  // these dimensions come first; the rest follow row-major
  bool row_major = false;           // or else they follow the memory of the port `lead`
  int lead = 0;
  bool free = true;  // no result depends on the order, so the walk may go in blocks
};

// Adds the row's layout to the plan, unless every port turns out dense.
void set_layout(Plan& plan, Row& row, std::span<const Strides> ports, c10::IntArrayRef sizes,
                WalkOrder order);

}  // namespace foreach
