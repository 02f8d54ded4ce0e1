// The Creation and Movement routines. Nearly all of their work is copies between views.
#include <c10/core/DefaultDtype.h>

#include <atomic>
#include <bit>

#include "compiler/dtypes.h"
#include "core/errors.h"
#include "cpu/library.h"
#include "cpu/split.h"
#include "cpu/tiles.h"
#include "routines/routine.h"

namespace foreach::routines {
namespace {

// Expanded views can have more elements together than a size can hold.
int64_t plus_elements(int64_t total, const c10::TensorImpl& tensor, const char* op) {
  if (__builtin_add_overflow(total, tensor.numel(), &total))
    fail(op, "the list has too many elements");
  return total;
}

// The part of a 1-D view from element `offset` on, in this shape.
View reshaped(const View& flat, int64_t offset, c10::IntArrayRef sizes) {
  int64_t stride = flat.strides.bytes[0];
  View part{
      flat.data + offset * stride, flat.dtype, {flat.strides.size, c10::DimVector(sizes.size())}};
  for (size_t d = sizes.size(); d-- > 0; stride *= sizes[d]) part.strides.bytes[d] = stride;
  return part;
}

View advanced(View view, size_t dim, int64_t count) {
  if (view.data) view.data += count * view.strides.bytes[dim];
  return view;
}

// A value in each dtype, made when it is first needed.
class Constants {
 public:
  Constants(RoutineCall& call, c10::Scalar value) : call_(call), value_(std::move(value)) {}

  const void* operator[](DType dtype) {
    const void*& known = known_[index_of(dtype)];
    return known ? known : known = call_.constant(value_, dtype);
  }

 private:
  RoutineCall& call_;
  c10::Scalar value_;
  const void* known_[kDTypes] = {};
};

// The shape that `amounts` gives the tensor, or nothing unless it keeps some of every dimension.
std::optional<c10::DimVector> padded_shape(c10::IntArrayRef sizes, c10::IntArrayRef amounts) {
  if (amounts.size() % 2 || amounts.size() / 2 > sizes.size()) return std::nullopt;
  c10::DimVector shape(sizes);
  for (size_t k = 0; k < amounts.size(); k += 2) {
    int64_t& size = shape.rbegin()[k / 2];
    const int64_t before = amounts[k], after = amounts[k + 1];
    if (std::max(before, after) > INT32_MAX || std::min(before, after) < -size) return std::nullopt;
    if (size + std::min<int64_t>(before, 0) + std::min<int64_t>(after, 0) <= 0) return std::nullopt;
    size += before + after;
  }
  return shape;
}

}  // namespace

// Options: the sizes of all shapes in a row, the rank of each, and the dtype.
void empty(RoutineCall& call) {
  const std::vector<int64_t> all = call.option(0).toIntVector(),
                             ranks = call.option(1).toIntVector();
  const auto dtype = native_dtype(call.option(2).toScalarType());
  call.expect_results(ranks.size());
  c10::IntArrayRef rest = all;
  for (size_t e = 0; e < ranks.size(); rest = rest.slice(ranks[e++])) {
    TORCH_CHECK_VALUE(ranks[e] >= 0 && ranks[e] <= std::ssize(rest),
                      "the ranks do not fit the sizes");
    const c10::IntArrayRef sizes = rest.slice(0, ranks[e]);
    if (!dtype) {
      call.hand_over(e, kNoKernels);
    } else if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; })) {
      call.hand_over(e);
    } else {
      call.result(e, sizes, {}, *dtype);
    }
  }
}

// Options: a dtype, or None.
void empty_like(RoutineCall& call) {
  const auto wanted = call.option(0).toOptional<c10::ScalarType>();
  call.expect_results(call.length(0));
  for (size_t e = 0; e < call.length(0); ++e) {
    const c10::TensorImpl& like = call.tensor(0, e);
    if (!call.takes_shape(0, e, e)) continue;
    if (const auto dtype = wanted ? native_dtype(*wanted) : dtype_of(like)) {
      call.result(e, like.sizes(), preserved_strides(like), *dtype);
    } else {
      call.hand_over(e, kNoKernels);
    }
  }
}

// Options: the rows and columns of each, in a row, and the dtype.
void eye(RoutineCall& call) {
  const std::vector<int64_t> all = call.option(0).toIntVector();
  const auto dtype = native_dtype(call.option(1).toScalarType());
  Constants zero(call, 0), one(call, 1);
  call.expect_results(all.size() / 2);
  for (size_t e = 0; e < all.size() / 2; ++e) {
    const int64_t rows = all[2 * e], columns = all[2 * e + 1], ones = std::min(rows, columns);
    if (!dtype || ones < 0 || !one[*dtype]) {
      dtype ? call.hand_over(e) : call.hand_over(e, kNoKernels);
      continue;
    }
    char* const data = call.result(e, {rows, columns}, {}, *dtype).data;
    if (ones == 0) continue;
    const int size = size_of(*dtype);
    call.before.fill({data, *dtype, {size, {size}}}, zero[*dtype], {rows * columns});
    call.after.fill({data, *dtype, {size, {(columns + 1) * size}}}, one[*dtype], {ones});
  }
  call.execute();
}

// Options: a dtype, or None.
void flatten(RoutineCall& call) {
  const auto wanted = call.option(0).toOptional<c10::ScalarType>();
  std::optional<c10::ScalarType> common = wanted;
  int64_t total = 0;
  call.expect_results(1);
  for (size_t e = 0; e < call.length(0); ++e) {
    if (!call.takes(0, e, 0)) return;
    total = plus_elements(total, call.tensor(0, e), "flatten");
    const c10::ScalarType own = call.tensor(0, e).dtype().toScalarType();
    if (!wanted && common != own) common = c10::promoteTypes(common.value_or(own), own);
  }
  const auto dtype = native_dtype(common.value_or(c10::get_default_dtype_as_scalartype()));
  if (!dtype) return call.hand_over(0, kNoKernels);
  const View flat = call.result(0, {total}, {}, *dtype);
  for (int64_t e = 0, offset = 0; offset < total; offset += call.tensor(0, e++).numel()) {
    const c10::IntArrayRef sizes = call.tensor(0, e).sizes();
    call.before.add(reshaped(flat, offset, sizes), call.view(0, e), sizes);
  }
  call.execute();
}

// Lists: the flat tensor alone, and the tensors to resemble.
void unflatten(RoutineCall& call) {
  TORCH_CHECK(call.length(0) == 1);
  const size_t entries = call.length(1);
  call.expect_results(entries);
  if (entries == 0 && call.tensor(0, 0).sym_numel() != 0)
    fail("unflatten", "flat has elements, but like is empty");
  bool native = entries > 0 && call.takes(0, 0) && call.tensor(0, 0).dim() == 1;
  int64_t total = 0;
  for (size_t e = 0; native && e < entries; ++e) {
    if ((native = call.takes_shape(1, e, e)))
      total = plus_elements(total, call.tensor(1, e), "unflatten");
  }
  if (!native || total != call.tensor(0, 0).numel()) {
    for (size_t e = 0; e < entries; ++e) call.hand_over(e, "not all of its tensors are plain");
    return;
  }
  const View flat = call.view(0, 0);
  for (size_t e = 0, offset = 0; e < entries; offset += call.tensor(1, e++).numel()) {
    const c10::TensorImpl& like = call.tensor(1, e);
    const View to = call.result(e, like.sizes(), preserved_strides(like), dtype_of(like));
    call.before.add(to, reshaped(flat, offset, like.sizes()), like.sizes());
  }
  call.execute();
}

// Options: the dimensions.
void flip(RoutineCall& call) {
  const std::vector<int64_t> dims = call.option(0).toIntVector();
  call.expect_results(call.length(0));
  for (size_t e = 0; e < call.length(0); ++e) {
    if (!call.takes(0, e)) continue;
    const c10::TensorImpl& source = call.tensor(0, e);
    const int64_t rank = source.dim();
    View from = call.view(0, e);
    uint64_t seen = 0;
    for (int64_t dim : dims) {
      if (dim < -rank || dim >= rank || rank > 64) break;
      dim += dim < 0 ? rank : 0;
      seen |= uint64_t{1} << dim;
      from = advanced(std::move(from), dim, source.sizes()[dim] - 1);
      from.strides.bytes[dim] *= -1;
    }
    if (std::popcount(seen) != std::ssize(dims)) {
      call.hand_over(e);
      continue;
    }
    const View to = call.result(e, source.sizes(), preserved_strides(source), from.dtype);
    call.before.add(to, from, source.sizes());
  }
  call.execute();
}

// Options: the amounts, as torch.nn.functional.pad takes them, and the value.
void pad(RoutineCall& call) {
  const std::vector<int64_t> amounts = call.option(0).toIntVector();
  const bool grows = std::ranges::any_of(amounts, [](int64_t amount) { return amount > 0; });
  Constants value(call, call.option(1).toScalar());
  call.expect_results(call.length(0));
  for (size_t e = 0; e < call.length(0); ++e) {
    if (!call.takes(0, e)) continue;
    const c10::TensorImpl& source = call.tensor(0, e);
    View from = call.view(0, e);
    std::optional<c10::DimVector> shape = padded_shape(source.sizes(), amounts);
    if (!shape || !value[from.dtype]) {
      call.hand_over(e);
      continue;
    }
    // PyTorch crops by cloning a view, and pads into the format that the tensor suggests.
    const c10::DimVector strides =
        grows ? suggested_strides(source, *shape) : dense_strides(*shape, source.strides());
    View to = call.result(e, *shape, strides, from.dtype);
    // Borders that are much of the result are thin strips, and slower to fill than all of it.
    const bool fills_all = c10::multiply_integers(*shape) / 5 * 4 > source.numel();
    if (fills_all) call.before.fill(to, value[to.dtype], *shape);
    // Each dimension in turn loses its two borders, and what is left at the end is the copy.
    for (size_t k = amounts.size(); k > 0; k -= 2) {
      const size_t dim = shape->size() - k / 2;
      const int64_t before = std::max<int64_t>(amounts[k - 2], 0),
                    after = std::max<int64_t>(amounts[k - 1], 0);
      const int64_t kept = (*shape)[dim] - before - after;
      if (!fills_all) {
        (*shape)[dim] = before;
        call.before.fill(to, value[to.dtype], *shape);
        (*shape)[dim] = after;
        call.before.fill(advanced(to, dim, before + kept), value[to.dtype], *shape);
      }
      (*shape)[dim] = kept;
      to = advanced(std::move(to), dim, before);
      from = advanced(std::move(from), dim, before - amounts[k - 2]);
    }
    (fills_all ? call.after : call.before).add(to, from, *shape);
    if (fills_all) call.catch_up();
  }
  call.execute();
}

// Lists: the sources, and the indices.
void take(RoutineCall& call) {
  struct Job {
    size_t entry;
    char *to, *from, *indices;
    int64_t size, count;
    int bytes;
  };
  constexpr int64_t kCost = 16;
  std::vector<Job> jobs;
  Split split(call.length(0));
  call.refuse_outs();
  call.expect_results(call.length(0));
  for (size_t e = 0; e < call.length(0); ++e) {
    if (!call.takes(0, e) || !call.takes(1, e)) continue;
    const c10::TensorImpl &source = call.tensor(0, e), &index = call.tensor(1, e);
    if (dtype_of(index) != DType::I64) {
      call.hand_over(e);
      continue;
    }
    if (!source.is_contiguous() && source.numel() / kCost > index.numel() + kChunk) {
      call.hand_over(e, "a few elements of a large strided tensor");  // not worth packing
      continue;
    }
    const View to = call.result(e, index.sizes(), {}, dtype_of(source));
    jobs.push_back({e, to.data, call.contiguous(0, e), call.contiguous(1, e), source.numel(),
                    index.numel(), to.strides.size});
    split.add((index.numel() + kChunk - 1) / kChunk, index.numel() * kCost);
  }
  std::vector<std::atomic<bool>> out_of_range(jobs.size());
  call.execute([&] {
    return split.run([&](Split::Position from, Split::Position to) {
      split.each(from, to, [&](size_t j, int64_t first, int64_t last) {
        const Job& job = jobs[j];
        const auto* indices = reinterpret_cast<const int64_t*>(job.indices);
        for (int64_t at = first * kChunk; at < last * kChunk; at += kChunk) {
          if (!kernels().movers[job.bytes].take(job.to + at * job.bytes, job.from, job.size,
                                                indices + at, std::min(kChunk, job.count - at))) {
            out_of_range[j] = true;
          }
        }
      });
    });
  });
  for (size_t j = 0; j < jobs.size(); ++j) {
    if (out_of_range[j]) call.hand_over(jobs[j].entry);
  }
}

}  // namespace foreach::routines
