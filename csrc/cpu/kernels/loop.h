// All that a printed loop includes. It is shipped with the package, to compile loops at run time.
#pragma once

#include "core/prefetch.h"
#include "cpu/kernels/packs.h"
#include "ops/activation.h"
#include "ops/logic.h"

namespace foreach::kernels {

// As `load`, for a tensor. Square roots and divisions fill the queue that would otherwise run ahead
// to the misses.
template <DType type>
Pack<type> fetch(const char* tile, int64_t at) {
  prefetch(tile + at * size_of(type) + 1024, Pack<type>::kBytes);
  return load<type>(tile, at);
}

}  // namespace foreach::kernels
