// The Rows routines: softmax, rms_norm and mm.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <c10/util/accumulate.h>

#include "cpu/library.h"
#include "cpu/lines.h"
#include "cpu/split.h"
#include "routines/routine.h"

namespace foreach::routines {
namespace {

// The job for an entry whose lines span the dimensions from `first` up to `last`.
LineJob line_job(RoutineCall& call, size_t entry, size_t first, size_t last, char* to) {
  const c10::TensorImpl& source = call.tensor(0, entry);
  const c10::IntArrayRef sizes = source.sizes();
  return {to,
          call.contiguous(0, entry),
          dtype_of(source),
          c10::multiply_integers(sizes.slice(0, first)),
          c10::multiply_integers(sizes.slice(first, last - first)),
          c10::multiply_integers(sizes.slice(last))};
}

}  // namespace

// Options: the dimension.
void softmax(RoutineCall& call) {
  const int64_t wanted = call.option(0).toInt();
  std::vector<LineJob> jobs;
  call.expect_results(call.length(0));
  for (size_t e = 0; e < call.length(0); ++e) {
    if (!call.takes(0, e)) continue;
    const c10::TensorImpl& source = call.tensor(0, e);
    const int64_t rank = source.dim(), bound = std::max<int64_t>(rank, 1);
    if (!is_floating(dtype_of(source)) || wanted < -bound || wanted >= bound) {
      call.hand_over(e);
      continue;
    }
    const int64_t dim = wanted < 0 ? wanted + bound : wanted;
    char* to = call.result(e, source.sizes(), {}, dtype_of(source)).data;
    if (to) jobs.push_back(line_job(call, e, dim, std::min(dim + 1, rank), to));
  }
  call.execute([&] { return run_lines(kernels().softmax, jobs); });
}

// Lists: the inputs, and their weights or none. Options: how many dimensions at the end of each
// entry are normalised, and epsilon or None.
void rms_norm(RoutineCall& call) {
  const std::vector<int64_t> ranks = call.option(0).toIntVector();
  const bool weighted = call.length(1) > 0;
  TORCH_CHECK_VALUE(ranks.size() == call.length(0),
                    "foreach.rms_norm: ranks needs a value for each entry");
  std::vector<LineJob> jobs;
  call.expect_results(call.length(0));
  for (size_t e = 0; e < call.length(0); ++e) {
    if (!call.takes(0, e) || (weighted && !call.takes(1, e))) continue;
    const c10::TensorImpl& source = call.tensor(0, e);
    const c10::IntArrayRef sizes = source.sizes();
    const DType dtype = dtype_of(source);
    const size_t first = sizes.size() - ranks[e];
    if (!is_floating(dtype) || first >= sizes.size() ||
        (weighted && (call.tensor(1, e).sizes() != sizes.slice(first) ||
                      !is_floating(dtype_of(call.tensor(1, e)))))) {
      call.hand_over(e);
      continue;
    }
    const c10::DimVector strides = suggested_strides(source, sizes);
    View to = call.result(e, sizes, strides, dtype);
    if (!to.data) continue;
    if (!strides.empty()) {
      const View rows = call.temporary(sizes, dtype);
      call.after.add(std::exchange(to, rows), rows, sizes);
    }
    LineJob& job = jobs.emplace_back(line_job(call, e, first, sizes.size(), to.data));
    job.epsilon =
        call.option(1).toOptional<double>().value_or(dtype == DType::F64 ? 0x1p-52 : 0x1p-23);
    if (weighted) {
      job.weights = call.contiguous(1, e);
      job.weight_dtype = dtype_of(call.tensor(1, e));
    }
  }
  call.execute([&] { return run_lines(kernels().rms_norm, jobs); });
}

// Lists: the left and the right matrices.
void mm(RoutineCall& call) {
  // From this many multiplications on, ATen shares one product between the cores well.
  constexpr double kLarge = 1 << 24;
  constexpr int64_t kCallCost = 16'000;
  // Only this thread may count references: a tensor's second one can need the GIL.
  struct Job {
    at::Tensor product, left, right;
  };
  std::vector<Job> small, large;
  Split split(call.length(0));
  call.refuse_outs();
  call.expect_results(call.length(0));
  for (size_t e = 0; e < call.length(0); ++e) {
    if (!call.takes(0, e) || !call.takes(1, e)) continue;
    const c10::TensorImpl &a = call.tensor(0, e), &b = call.tensor(1, e);
    if (a.dim() != 2 || b.dim() != 2 || a.sizes()[1] != b.sizes()[0] || a.dtype() != b.dtype() ||
        !is_floating(dtype_of(a)) || a.itemsize() == 1) {
      call.hand_over(e);
      continue;
    }
    call.result(e, {a.sizes()[0], b.sizes()[1]}, {}, dtype_of(a));
    const double products = static_cast<double>(a.numel()) * b.sizes()[1];
    (products < kLarge ? small : large)
        .push_back({at::Tensor(call.result(e)), own(&call.tensor(0, e)), own(&call.tensor(1, e))});
    if (products < kLarge) split.add(1, kCallCost + products / 2 + a.numel() + b.numel());
  }
  const auto multiply = [](Job& job) {
    const at::AutoDispatchBelowADInplaceOrView below;  // other threads have modes of their own
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    at::cpu::mm_out(job.product, job.left, job.right);
  };
  // ATen may count references to the operands too, so the workers must be able to take the GIL.
  call.always_unlock();
  call.execute([&] {
    std::ranges::for_each(large, multiply);
    return split.run([&](Split::Position from, Split::Position to) {
      split.each(from, to, [&](size_t job, int64_t, int64_t) { multiply(small[job]); });
    });
  });
}

}  // namespace foreach::routines
