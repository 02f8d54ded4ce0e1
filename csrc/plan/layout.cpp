// Orders and merges dimensions, and allocates outputs.
#include "plan/layout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "compiler/dtypes.h"
#include "plan/tensors.h"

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

// The dimensions that are longer than 1, innermost first.
c10::DimVector walk(c10::IntArrayRef sizes, const Strides& lead, WalkOrder order) {
  c10::DimVector dims;
  for (int64_t dim = std::ssize(sizes) - 1; dim >= 0; --dim) {
    if (sizes[dim] != 1) dims.push_back(dim);
  }
  const auto rank = [&](int64_t dim) -> std::pair<bool, uint64_t> {
    if (!(order.reduced >> dim % 64 & 1)) return {true, 0};
    return {false, order.row_major ? 0 : lead.bytes[dim] - 1};  // a stride of zero goes last
  };
  // An insertion sort is stable, and allocates nothing.
  for (auto dim = dims.begin(); dim != dims.end(); ++dim) {
    std::rotate(std::ranges::upper_bound(dims.begin(), dim, rank(*dim), {}, rank), dim, dim + 1);
  }
  return dims;
}

// The place in `dims` along which a port's memory runs, for a port that strides along the first.
std::optional<size_t> transposed_dim(std::span<const Strides> ports, const c10::DimVector& dims) {
  for (const auto& [size, bytes] : ports) {
    for (size_t d = 1; d < dims.size(); ++d) {
      if (bytes[dims[d]] == size && std::abs(bytes[dims[0]]) > size) return d;
    }
  }
  return std::nullopt;
}

}  // namespace

bool are_row_major(Tensors ports, const Interface& program) {
  for (size_t p = 0; p < ports.size(); ++p) {
    const bool fits = program.ports[p].packed
                          ? holds_blocks(*ports[p], ports[0]->numel())
                          : ports[p]->sizes() == ports[0]->sizes() && ports[p]->is_contiguous();
    if (!fits) return false;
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

Strides strides_of(const c10::TensorImpl& tensor, int64_t rank) {
  Strides strides{static_cast<int>(tensor.itemsize()), c10::DimVector(rank)};
  const c10::IntArrayRef sizes = tensor.sizes(), elements = tensor.strides();
  for (int64_t own = std::ssize(sizes) - 1; own >= 0 && --rank >= 0; --own) {
    strides.bytes[rank] = sizes[own] == 1 ? 0 : elements[own] * strides.size;
  }
  return strides;
}

void set_layout(Plan& plan, Row& row, std::span<const Strides> ports, c10::IntArrayRef sizes,
                WalkOrder order) {
  if (row.numel == 0) return;
  Layout layout;
  c10::DimVector dims;  // the first of each run that merges into one
  for (int64_t dim : walk(sizes, ports[order.lead], order)) {
    const auto continues = [&](const Strides& port) {
      return port.bytes[dim] == port.bytes[dims.back()] * layout.sizes.back();
    };
    if (!dims.empty() && std::ranges::all_of(ports, continues)) {
      layout.sizes.back() *= sizes[dim];
    } else {
      dims.push_back(dim);
      layout.sizes.push_back(sizes[dim]);
    }
  }
  if (const auto across = order.free ? transposed_dim(ports, dims) : std::nullopt) {
    std::swap(dims[1], dims[*across]);
    std::swap(layout.sizes[1], layout.sizes[*across]);
    layout.transposes = true;
  }
  if (dims.size() == 1) layout.sizes.push_back(1);
  for (size_t p = 0; p < ports.size(); ++p) {
    bool dense = true;
    int64_t packed = ports[p].size;
    for (size_t d = 0; d < layout.sizes.size(); packed *= layout.sizes[d++]) {
      layout.strides.push_back(d < dims.size() ? ports[p].bytes[dims[d]] : packed);
      dense &= layout.strides.back() == packed;
    }
    layout.dense |= uint64_t{dense} << p;
  }
  if (std::popcount(layout.dense) == std::ssize(ports)) return;
  row.layout = plan.layouts.size();
  plan.layouts.push_back(std::move(layout));
}

}  // namespace foreach
