// Runs a line kernel, such as softmax, over many tensors in one parallel region.
#pragma once

#include <span>

#include "core/kernel.h"

namespace foreach {

// Contiguous memory of shape [outer, length, inner], whose lines run along the middle dimension.
struct LineJob {
  char* to;
  char* from;
  DType dtype;
  int64_t outer, length, inner;
  const char* weights = nullptr;  // contiguous, of `length` elements
  DType weight_dtype = DType::F32;
  double epsilon = 0;
};

// Returns how many threads took part.
int run_lines(const LineKernels& kernels, std::span<const LineJob> jobs);

}  // namespace foreach
