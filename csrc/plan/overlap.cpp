// Overlap by address ranges: sort them, and look into each cluster that holds a write.
#include "plan/overlap.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "plan/errors.h"
#include "plan/tensors.h"

namespace foreach {
namespace {

struct Range {
  const char* begin;
  const char* end;
  size_t row;
  int argument;
  bool written;
};

std::vector<Range> ranges_of(const Call& call, const Plan& plan) {
  std::vector<Range> ranges;
  for (size_t r = 0; r < plan.rows.size(); ++r) {
    const Row& row = plan.rows[r];
    char* const* data = &plan.data[row.data];
    const auto add = [&](const Port& port) {
      const char* begin = *data++;
      if (port.fresh) return;
      const int64_t extent = extent_of(*call.arguments[port.index].tensors[row.entry]);
      if (extent == 0) return;
      ranges.push_back({begin, begin + extent * size_of(port.dtype), r, port.index,
                        call.graph.parameters[port.index].written});
    };
    for (const Port& port : row.program->ports) add(port);
    for (const ScalarPort& scalar : row.program->scalar_outputs) add(scalar.port);
  }
  return ranges;
}

bool is_same_view(const c10::TensorImpl& a, const c10::TensorImpl& b) {
  if (a.data() != b.data() || a.dtype() != b.dtype() || a.sizes() != b.sizes()) return false;
  for (int64_t d = 0; d < a.dim(); ++d) {
    if (a.sizes()[d] != 1 && a.strides()[d] != b.strides()[d]) return false;
  }
  return true;
}

// For two ranges of one entry. Returns whether the kernels can take them as they are.
bool can_share(const Call& call, size_t entry, const Range& a, const Range& b) {
  if (!(a.written || b.written) || a.end <= b.begin || b.end <= a.begin) return true;
  const c10::TensorImpl& first = *call.arguments[a.argument].tensors[entry];
  const c10::TensorImpl& second = *call.arguments[b.argument].tensors[entry];
  if (is_same_view(first, second)) return call.graph.tolerates_alias;
  const bool reinterprets =
      a.begin == b.begin && a.end == b.end && first.strides() == second.strides();
  if (!reinterprets && first.is_non_overlapping_and_dense() &&
      second.is_non_overlapping_and_dense()) {
    const auto [target, source] = a.written ? std::pair(a, b) : std::pair(b, a);
    fail(call.graph.name, call.label(source.argument, entry), " shares part of its memory with ",
         call.label(target.argument, entry), ", which is written; clone it first");
  }
  return false;
}

bool has_concrete_strides(const c10::TensorImpl& tensor) {
  return !tensor.has_symbolic_sizes_strides() && !tensor.is_nested() &&
         tensor.layout() == c10::kStrided;
}

SelfOverlap self_overlap(const c10::TensorImpl& tensor) {
  if (tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return SelfOverlap::No;
  c10::SmallVector<std::pair<int64_t, int64_t>, 8> dims;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.sizes()[d] > 1) dims.emplace_back(tensor.strides()[d], tensor.sizes()[d]);
  }
  std::ranges::sort(dims);
  SelfOverlap verdict = SelfOverlap::No;
  int64_t extent = 1, count = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < extent) verdict = SelfOverlap::Maybe;
    extent += stride * (size - 1);
    count *= size;
    if (count > extent) return SelfOverlap::Yes;  // more elements than places
  }
  return verdict;
}

}  // namespace

bool StorageWatch::suspicious() const {
  if (borrows_) return true;
  const size_t mask = std::bit_ceil(4 * written_.size() + 2) - 1;
  c10::SmallVector<const c10::StorageImpl*, 256> table(mask + 1);
  const auto slot_of = [&](const c10::StorageImpl* storage) -> auto& {
    // Neighbours in the heap stay neighbours here, so a long list's table is read in order.
    const auto address = reinterpret_cast<uintptr_t>(storage);
    size_t at = address / 64 + ((address >> 16) * 0x9e3779b97f4a7c15 >> 32);
    while (table[at & mask] && table[at & mask] != storage) ++at;
    return table[at & mask];
  };
  return std::ranges::any_of(written_, [&](auto* s) { return std::exchange(slot_of(s), s); }) ||
         std::ranges::any_of(read_, slot_of);
}

std::vector<Sharing> find_sharing(const Call& call, const Plan& plan) {
  std::vector<Range> ranges = ranges_of(call, plan);
  std::vector<Sharing> sharing(plan.rows.size(), Sharing::None);
  for (size_t i = 0; i < ranges.size(); ++i) {
    for (size_t j = i + 1; j < ranges.size() && ranges[j].row == ranges[i].row; ++j) {
      const size_t row = ranges[i].row;
      if (!can_share(call, plan.rows[row].entry, ranges[i], ranges[j]))
        sharing[row] = Sharing::WithinEntry;
    }
  }
  std::ranges::sort(ranges, {}, &Range::begin);
  for (auto first = ranges.begin(), last = first; first != ranges.end(); first = last) {
    bool written = false, several_rows = false;
    for (const char* end = first->end; last != ranges.end() && last->begin < end; ++last) {
      end = std::max(end, last->end);
      written |= last->written;
      several_rows |= last->row != first->row;
    }
    for (auto range = first; written && several_rows && range != last; ++range) {
      sharing[range->row] = std::max(sharing[range->row], Sharing::AcrossEntries);
    }
  }
  return sharing;
}

SelfOverlap check_destination(const Call& call, int argument, size_t entry) {
  const c10::TensorImpl& tensor = *call.arguments[argument].tensors[entry];
  if (!tensor.version_counter().enabled() && !c10::InferenceMode::is_enabled()) {
    fail(call.graph.name, call.label(argument, entry),
         " is an inference tensor, which cannot be written outside inference mode");
  }
  const SelfOverlap overlap = has_concrete_strides(tensor) ? self_overlap(tensor) : SelfOverlap::No;
  if (overlap == SelfOverlap::Yes && !call.graph.fills) {
    fail(call.graph.name, call.label(argument, entry), " overlaps itself (shape ",
         shape_text(tensor.sizes()), ", strides ", shape_text(tensor.strides()),
         "), so it cannot be written; clone it first");
  }
  return overlap;
}

}  // namespace foreach
