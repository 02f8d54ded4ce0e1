// Orders and merges dimensions, and allocates outputs.
#include "plan/layout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <sys/mman.h>

#include <algorithm>

#include "plan/dtypes.h"

namespace foreach {
namespace {

// A fresh large tensor otherwise spends half its time in page faults.
void prefer_huge_pages([[maybe_unused]] const at::TensorBase& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const size_t bytes = tensor.storage().nbytes();
  if (bytes < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// Zero along a dimension that the tensor is broadcast over. `dim` counts from the back, from 1.
int64_t stride_from_back(const c10::TensorImpl& tensor, int64_t dim) {
  const int64_t own = tensor.dim() - dim;
  return own < 0 || tensor.sizes()[own] == 1 ? 0 : tensor.strides()[own] * tensor.itemsize();
}

}  // namespace

bool are_dense_alike(Tensors tensors, bool row_major) {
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

c10::DimVector result_strides(Tensors inputs) {
  if (std::ranges::all_of(inputs, [](auto* tensor) { return tensor->is_contiguous(); })) return {};
  // The rules are intricate, so ask the iterator that PyTorch's own ops use. Its output is on the
  // meta device, and costs no memory.
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).check_all_same_device(false).set_check_mem_overlap(false);
  config.declare_static_dtype_and_device(at::kByte, at::kMeta).add_owned_output(at::Tensor());
  for (c10::TensorImpl* input : inputs) config.add_owned_const_input(own(input));
  return c10::DimVector(config.build().output().strides());
}

at::TensorBase allocate(c10::IntArrayRef sizes, c10::IntArrayRef strides, DType dtype) {
  at::TensorBase tensor = strides.empty()
                              ? at::detail::empty_cpu(sizes, scalar_type(dtype))
                              : at::detail::empty_strided_cpu(sizes, strides, scalar_type(dtype));
  prefer_huge_pages(tensor);
  return tensor;
}

std::optional<Layout> make_layout(Tensors ports, c10::IntArrayRef sizes, WalkOrder order) {
  const int64_t rank = sizes.size();
  c10::DimVector dims;  // counted from the back
  for (int64_t dim = 1; dim <= rank; ++dim) {
    if (sizes[rank - dim] == 0) return std::nullopt;
    if (sizes[rank - dim] != 1) dims.push_back(dim);
  }
  const auto is_reduced = [&](int64_t dim) { return order.reduced >> (rank - dim) % 64 & 1; };
  const auto kept = std::stable_partition(dims.begin(), dims.end(), is_reduced);
  if (!order.row_major) {
    std::ranges::stable_sort(dims.begin(), kept, {}, [&](int64_t dim) {
      return static_cast<uint64_t>(stride_from_back(*ports[order.lead], dim) -
                                   1);  // zero goes last
    });
  }

  Layout layout;
  c10::DimVector merged;
  for (int64_t dim : dims) {
    const auto continues = [&](const c10::TensorImpl* port) {
      return stride_from_back(*port, dim) ==
             stride_from_back(*port, merged.back()) * layout.sizes.back();
    };
    if (!merged.empty() && std::ranges::all_of(ports, continues)) {
      layout.sizes.back() *= sizes[rank - dim];
    } else {
      merged.push_back(dim);
      layout.sizes.push_back(sizes[rank - dim]);
    }
  }
  for (const c10::TensorImpl* port : ports) {
    bool dense = true;
    int64_t packed = port->itemsize();
    for (size_t d = 0; d < merged.size(); packed *= layout.sizes[d++]) {
      layout.strides.push_back(stride_from_back(*port, merged[d]));
      dense &= layout.strides.back() == packed;
    }
    layout.dense.push_back(dense);
  }
  if (std::count(layout.dense.begin(), layout.dense.end(), false) == 0) return std::nullopt;
  return layout;
}

int64_t extent_of(const c10::TensorImpl& tensor) {
  if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) return tensor.numel();
  int64_t extent = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d)
    extent += (tensor.sizes()[d] - 1) * tensor.strides()[d];
  return extent;
}

}  // namespace foreach
