// The one way to PyTorch's threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace foreach {

// Note [No OpenMP of our own]
// at::parallel_for is an OpenMP pragma in a header. Clang would compile it into calls of LLVM's
// runtime, a second pool beside PyTorch's that torch.set_num_threads does not reach. So nothing
// here is built with OpenMP, which makes at::parallel_for a serial loop: use this instead. It is
// the at::parallel_for over [0, count) that was compiled into PyTorch.
void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> work);

// How many threads the regions that this thread starts may have. Unlike torch.set_num_threads, it
// leaves other threads alone, and rebuilds no pool.
void set_threads_of_caller(int count);

}  // namespace foreach
