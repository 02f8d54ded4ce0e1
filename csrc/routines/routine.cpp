// What all routines share: checks, results, `out=`, and copies on the engine's executor.
#include "routines/routine.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ScalarOps.h>
#include <c10/core/InferenceMode.h>

#include "compiler/compile.h"
#include "compiler/dtypes.h"
#include "core/errors.h"
#include "cpu/executor.h"
#include "cpu/lower.h"

namespace foreach {
namespace {

struct Routine {
  std::string_view name;
  void (*function)(RoutineCall&);
  size_t lists;
  bool pairs = false;  // its two lists have one length
};

constexpr Routine kRoutines[] = {{"empty", routines::empty, 0},
                                 {"empty_like", routines::empty_like, 1},
                                 {"eye", routines::eye, 0},
                                 {"flatten", routines::flatten, 1},
                                 {"unflatten", routines::unflatten, 2},
                                 {"flip", routines::flip, 1},
                                 {"pad", routines::pad, 1},
                                 {"take", routines::take, 2, true},
                                 {"softmax", routines::softmax, 1},
                                 {"rms_norm", routines::rms_norm, 2, true},
                                 {"mm", routines::mm, 2, true}};

const char* why_unusual(const c10::TensorImpl& tensor, Tensors subclasses) {
  if (!is_plain(tensor)) return why_not_plain(tensor);
  if (std::ranges::binary_search(subclasses, &tensor)) return "a tensor subclass";
  return native_dtype(tensor.dtype().toScalarType()) ? nullptr : kNoKernels;
}

View view_of(const c10::TensorImpl& tensor, auto refuse) {
  const DType dtype = dtype_of(tensor);
  return {address_of(tensor, size_of(dtype), refuse), dtype, strides_of(tensor, tensor.dim())};
}

// For a tensor whose storage is known to hold it.
View view_of(const c10::TensorImpl& tensor) {
  return view_of(tensor, [](auto...) { TORCH_INTERNAL_ASSERT(false); });
}

}  // namespace

DType dtype_of(const c10::TensorImpl& tensor) {
  return *native_dtype(tensor.dtype().toScalarType());
}

c10::DimVector dense_strides(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  return c10::DimVector(at::infer_dense_strides(sizes, strides));
}

c10::DimVector preserved_strides(const c10::TensorImpl& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return c10::DimVector(tensor.strides());
  return dense_strides(tensor.sizes(), tensor.strides());
}

c10::DimVector suggested_strides(const c10::TensorImpl& tensor, c10::IntArrayRef sizes) {
  if (tensor.is_strides_like_channels_last())
    return c10::DimVector(c10::get_channels_last_strides_2d(sizes));
  if (tensor.is_strides_like_channels_last_3d())
    return c10::DimVector(c10::get_channels_last_strides_3d(sizes));
  return {};
}

void Moves::add(const View& to, const View& from, c10::IntArrayRef sizes) {
  const int64_t numel = c10::multiply_integers(sizes);
  if (numel == 0) return;
  const Code*& code = codes_[index_of(to.dtype)][index_of(from.dtype)];
  if (!code) {
    static const Graph& graph = lasting_graph("name move; list to; list from; like 1 0; write 2 0");
    Signature signature(2, DType::F32);
    signature.set(0, {to.dtype, Category::Dimensioned, Level::Element});
    signature.set(1, {from.dtype, Category::Dimensioned, Level::Element});
    code = &code_for(program_for(graph, signature, 0));
  }
  Row& row = plan_.rows.emplace_back(Row{.code = code, .numel = numel, .data = plan_.data.size()});
  plan_.data.insert(plan_.data.end(), {to.data, from.data});
  const Strides ports[] = {to.strides, from.strides};
  set_layout(plan_, row, ports, sizes, {});
}

void Moves::fill(const View& to, const void* value, c10::IntArrayRef sizes) {
  char* data = static_cast<char*>(const_cast<void*>(value));
  add(to, {data, to.dtype, {to.strides.size, c10::DimVector(sizes.size())}}, sizes);
}

int Moves::run() { return plan_.rows.empty() ? 0 : execute(plan_, plan_.rows); }

RoutineCall::RoutineCall(std::string_view name, std::span<const List> lists,
                         c10::ArrayRef<c10::IValue> options, Tensors outs, Tensors subclasses)
    : name_(name),
      lists_(lists),
      options_(options),
      outs_(outs),
      subclasses_(subclasses),
      watch_(outs.size(), outs.size()) {
  for (const c10::TensorImpl* out : outs) {
    fits_ = fits_ && !why_unusual(*out, subclasses) && out->is_non_overlapping_and_dense() &&
            (out->version_counter().enabled() || c10::InferenceMode::is_enabled());
    if (!fits_) return;
    storage_of(*out).mutable_data();  // a copy-on-write storage moves when it is claimed
    watch_.write({&storage_of(*out)});
  }
}

std::optional<std::vector<at::TensorBase>> RoutineCall::run() && {
  const Routine* routine = std::ranges::find(kRoutines, name_, &Routine::name);
  TORCH_CHECK(routine != std::end(kRoutines) && routine->lists == lists_.size());
  if (routine->pairs && length(0) != length(1) && !(name_ == "rms_norm" && length(1) == 0)) {
    fail(name_, lists_[1].name, " has ", length(1), " entries, but ", lists_[0].name, " has ",
         length(0));
  }
  if (fits_) routine->function(*this);
  if (!fits_) return std::nullopt;
  for (c10::TensorImpl* out : outs_) out->bump_version();
  if (active_report && worth_reporting_)
    active_report->push_back({std::string(name_), threads_, std::move(paths_)});
  return std::move(results_);
}

void RoutineCall::expect_results(size_t count) {
  fits_ &= outs_.empty() || outs_.size() == count;
  results_.resize(count);
  paths_.resize(count, {"dense", ""});
}

bool RoutineCall::takes_shape(int list, size_t entry, size_t result) {
  const char* reason = why_unusual(tensor(list, entry), subclasses_);
  if (reason) hand_over(result, reason);
  return !reason;
}

bool RoutineCall::takes(int list, size_t entry, size_t result) {
  if (!takes_shape(list, entry, result)) return false;
  const c10::TensorImpl& source = tensor(list, entry);
  address_of(source, source.itemsize(),
             [&](const auto&... why) { fail(name_, lists_[list].name, "[", entry, "]", why...); });
  if (!source.is_contiguous()) paths_[result] = {"tiled", "strided or broadcast"};
  return true;
}

void RoutineCall::hand_over(size_t result, const char* reason) {
  refuse_outs();
  worth_reporting_ = true;
  results_[result].reset();
  paths_[result] = {"pytorch", reason};
}

View RoutineCall::view(int list, size_t entry) {
  if (!outs_.empty()) watch_.read({&storage_of(tensor(list, entry))});
  return view_of(tensor(list, entry));
}

char* RoutineCall::contiguous(int list, size_t entry) {
  const c10::TensorImpl& source = tensor(list, entry);
  const View from = view(list, entry);
  if (source.is_contiguous()) return from.data;
  const View copy = temporary(source.sizes(), from.dtype);
  before.add(copy, from, source.sizes());
  return copy.data;
}

View RoutineCall::result(size_t index, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         DType dtype) {
  if (fits_ && !outs_.empty()) {
    c10::TensorImpl& out = *outs_[index];
    fits_ =
        out.sizes() == sizes && dtype_of(out) == dtype && (!strides.empty() || out.is_contiguous());
    if (fits_) {
      results_[index] = own(&out);
      elements_ += out.numel();
      return view_of(out, [&](const auto&... why) { fail(name_, "out[", index, "]", why...); });
    }
  }
  results_[index] = allocate(sizes, strides, dtype);
  elements_ += results_[index].numel();
  return view_of(*results_[index].unsafeGetTensorImpl());
}

View RoutineCall::temporary(c10::IntArrayRef sizes, DType dtype) {
  return view_of(*temporaries_.emplace_back(allocate(sizes, {}, dtype)).unsafeGetTensorImpl());
}

const void* RoutineCall::constant(const c10::Scalar& value, DType dtype) {
  // A fill wraps a negative number around into an unsigned type, but PyTorch's pad refuses it.
  if (!c10::isSignedType(scalar_type(dtype)) && value.toDouble() < 0) return nullptr;
  try {
    const at::Tensor tensor = at::detail::scalar_tensor_static(value, scalar_type(dtype), at::kCPU);
    return temporaries_.emplace_back(tensor).const_data_ptr();
  } catch (const std::exception&) {
    return nullptr;
  }
}

void RoutineCall::execute(c10::function_ref<int()> work) {
  fits_ &= !watch_.suspicious();
  if (!fits_) return;
  worth_reporting_ = true;
  const auto all = [&] { threads_ = std::max({threads_, before.run(), work(), after.run()}); };
  Host::instance->run(elements_, all);
}

void RoutineCall::catch_up() {
  constexpr int64_t kCachedElements = 1 << 21;
  if (!outs_.empty() || elements_ < kCachedElements) return;
  execute();
  before = after = {};
  elements_ = 0;
}

}  // namespace foreach
