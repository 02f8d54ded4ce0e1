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

struct WalkOrder {
  uint64_t reduced =
      ~uint64_t{0};        // these dimensions come first; the rest follow in row-major order
  bool row_major = false;  // or else they follow the memory of the port `lead`
  int lead = 0;
};

// Returns nothing if every port turns out dense.
std::optional<Layout> make_layout(Tensors ports, c10::IntArrayRef sizes, WalkOrder order);

// How many elements lie between the tensor's first and last, inclusive.
int64_t extent_of(const c10::TensorImpl& tensor);

}  // namespace foreach
