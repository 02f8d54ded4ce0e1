// Memory layout: the order in which an entry is walked, and the strides of fresh outputs.
#pragma once

#include <c10/util/DimVector.h>

#include <span>

#include "cpu/plan.h"
#include "plan/call.h"

namespace foreach {

using Tensors = std::span<c10::TensorImpl* const>;

// Whether the tensors have one shape and fill their memory in one order, with no gaps.
inline bool are_dense_alike(Tensors tensors, bool row_major) {
  const c10::TensorImpl& first = *tensors[0];
  const c10::IntArrayRef sizes = first.sizes(), strides = first.strides();
  const bool contiguous = first.is_contiguous();
  if (!contiguous && (row_major || !first.is_non_overlapping_and_dense())) return false;
  for (const c10::TensorImpl* other : tensors.subspan(1)) {
    const c10::IntArrayRef other_sizes = other->sizes();
    if (other_sizes.size() != sizes.size() || (contiguous && !other->is_contiguous())) return false;
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (other_sizes[d] != sizes[d]) return false;
      if (!contiguous && sizes[d] != 1 && other->strides()[d] != strides[d]) return false;
    }
  }
  return true;
}

bool are_row_major(Tensors ports, const Interface& program);

// Whether a program can walk these ports as one dense run.
inline bool are_one_run(Tensors ports, const Interface& program) {
  return program.row_major ? are_row_major(ports, program) : are_dense_alike(ports, false);
}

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
