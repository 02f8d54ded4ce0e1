// Routines: list ops that no graph can express, because they change shapes or work along lines.
//
// Note [Routines hand over]
// A routine checks an entry only so far as to know that it can run it. Any other entry it
// hands over, and Python gives that to PyTorch's own op, which computes it or raises what PyTorch
// raises. Results are fresh tensors, so a late error has written nothing that a caller can see.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include "plan/host.h"
#include "plan/layout.h"
#include "plan/overlap.h"
#include "plan/report.h"
#include "plan/tensors.h"

namespace foreach {

// Some elements of a tensor.
struct View {
  char* data;
  DType dtype;
  Strides strides;
};

// Copies between views, which convert on the way. None may touch what another writes.
class Moves {
 public:
  void add(const View& to, const View& from, c10::IntArrayRef sizes);
  void fill(const View& to, const void* value, c10::IntArrayRef sizes);

  // Returns how many threads took part.
  int run();

 private:
  Plan plan_;
  const Code* codes_[kDTypes][kDTypes] = {};
};

class RoutineCall {
 public:
  struct List {
    std::string_view name;
    Tensors tensors;
  };

  // `outs` may be empty. `subclasses` are the tensors that have a __torch_function__, sorted.
  RoutineCall(std::string_view name, std::span<const List> lists,
              c10::ArrayRef<c10::IValue> options, Tensors outs, Tensors subclasses);

  // A tensor for each result, undefined where it is handed over. Nothing if `outs` did not fit.
  std::optional<std::vector<at::TensorBase>> run() &&;

  // The rest is for the routines.

  size_t length(int list) const { return lists_[list].tensors.size(); }
  c10::TensorImpl& tensor(int list, size_t entry) const { return *lists_[list].tensors[entry]; }
  const c10::IValue& option(int index) const { return options_.at(index); }
  void expect_results(size_t count);

  // Whether the kernels can read this tensor. If not, `result` is handed over.
  bool takes(int list, size_t entry, size_t result);
  bool takes(int list, size_t entry) { return takes(list, entry, entry); }
  // The same for a tensor that only lends its shape, dtype and strides.
  bool takes_shape(int list, size_t entry, size_t result);
  void hand_over(size_t result, const char* reason = "its arguments are unusual");

  View view(int list, size_t entry);

  // The tensor's elements in row-major order, in a copy if need be. Valid once `execute` starts.
  char* contiguous(int list, size_t entry);

  // Makes a result: contiguous if `strides` is empty, and else preferably with those.
  View result(size_t index, c10::IntArrayRef sizes, c10::IntArrayRef strides, DType dtype);
  at::TensorBase& result(size_t index) { return results_[index]; }

  View temporary(c10::IntArrayRef sizes, DType dtype);

  // A value of this dtype for `Moves::fill`, or null if the dtype cannot hold it.
  const void* constant(const c10::Scalar& value, DType dtype);

  // For a routine that may find an error only as it writes.
  void refuse_outs() { fits_ &= outs_.empty(); }

  void always_unlock() { elements_ = kElementsWorthUnlocking; }

  // Runs `before`, then `work`, which returns how many threads it used, then `after`.
  void execute(c10::function_ref<int()> work = [] { return 0; });

  // Executes the moves so far once they fill the cache, where `after` then finds what `before`
  // wrote. It waits if there are `outs`, which must not be written until all entries are checked.
  void catch_up();

  Moves before, after;

 private:
  std::string_view name_;
  std::span<const List> lists_;
  c10::ArrayRef<c10::IValue> options_;
  Tensors outs_, subclasses_;
  StorageWatch watch_;
  bool fits_ = true;
  bool worth_reporting_ = false;  // it did more than allocate
  std::vector<at::TensorBase> results_, temporaries_;
  std::vector<CallReport::Entry> paths_;
  int64_t elements_ = 0;
  int threads_ = 0;
};

DType dtype_of(const c10::TensorImpl& tensor);

// The strides that `torch.preserve_format` gives a copy of a view.
c10::DimVector dense_strides(c10::IntArrayRef sizes, c10::IntArrayRef strides);
c10::DimVector preserved_strides(const c10::TensorImpl& tensor);

// Strides for these sizes in a channels-last format, if the tensor suggests one, or else none.
c10::DimVector suggested_strides(const c10::TensorImpl& tensor, c10::IntArrayRef sizes);

// The routines, by their names in the list API. They are in movement.cpp and rows.cpp.
namespace routines {

void empty(RoutineCall&), empty_like(RoutineCall&), eye(RoutineCall&);
void flatten(RoutineCall&), unflatten(RoutineCall&), flip(RoutineCall&), pad(RoutineCall&),
    take(RoutineCall&);
void softmax(RoutineCall&), rms_norm(RoutineCall&), mm(RoutineCall&);
}  // namespace routines

}  // namespace foreach
