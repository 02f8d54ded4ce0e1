// Parallel regions through PyTorch's C interface; see Note [No OpenMP of our own].
#include "cpu/threads.h"

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

// That of PyTorch's runtime, which it has loaded for all to see.
extern "C" [[gnu::weak, gnu::visibility("default")]] void omp_set_num_threads(int);

namespace foreach {

void set_threads_of_caller(int count) {
  if (omp_set_num_threads) omp_set_num_threads(count);
}

void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> work) {
  struct Region {
    c10::function_ref<void(int64_t, int64_t)> work;
    std::atomic_flag has_failed;
    std::exception_ptr error;  // the first, which the C interface would reduce to a status
  } region{work, {}, {}};

  const auto run = [](int64_t begin, int64_t end, void* context) {
    Region& region = *static_cast<Region*>(context);
    try {
      region.work(begin, end);
    } catch (...) {
      if (!region.has_failed.test_and_set()) region.error = std::current_exception();
    }
  };
  TORCH_CHECK(torch_parallel_for(0, count, grain, run, &region) == AOTI_TORCH_SUCCESS,
              "PyTorch could not start its threads");
  if (region.error) std::rethrow_exception(region.error);
}

}  // namespace foreach
