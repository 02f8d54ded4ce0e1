// Each group is folded in order, in float64, so nothing depends on where threads meet.
#include "cpu/short_groups.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "cpu/library.h"
#include "cpu/loops.h"
#include "cpu/scalars.h"
#include "cpu/split.h"
#include "cpu/tiles.h"
#include "ops/op.h"

namespace foreach {
namespace {

constexpr int64_t kLongest = 64, kUnit = 1024;  // elements of a group; groups that run together

// It takes the place of the reducer's partial result.
struct Progress : Partial {
  double* next;
  int64_t extent;
};

template <class T, auto join>
void fold(const Instruction& ins, char* const* slots, Span span) {
  auto& progress = *static_cast<Progress*>(reinterpret_cast<Partial*>(slots[ins.out]));
  const T *x = reinterpret_cast<const T*>(slots[ins.in[0]]), *const end = x + span.count;
  const int64_t extent = progress.extent;
  const auto one_by_one = [&] {
    progress.value = progress.count++ ? join(progress.value, *x) : *x;
    if (++x; progress.count == extent) *progress.next++ = progress.value, progress.count = 0;
  };
  while (progress.count && x < end) one_by_one();
  double* next = progress.next;
  if (extent == 1) next = std::copy(std::exchange(x, end), end, next);
  for (; end - x >= extent; x += extent) {
    double total = x[0];
    for (int64_t k = 1; k < extent; ++k) total = join(total, x[k]);
    *next++ = total;
  }
  progress.next = next;
  while (x < end) one_by_one();
}

double add(double a, double b) { return a + b; }
double larger(double a, double b) { return b > a || b != b ? b : a; }
double smaller(double a, double b) { return b < a || b != b ? b : a; }

template <class T>
Kernel fold_for(std::string_view op) {
  if (op == "sum" || op == "mean") return fold<T, add>;
  return op == "max" ? fold<T, larger> : op == "min" ? fold<T, smaller> : nullptr;
}

// What can replace the last instruction of the pass, or null.
Kernel fold_for(const Pass& pass) {
  const Pass::Reduction& reduction = pass.reductions[0];
  const auto takes = [&](DType type) {
    return pass.instructions.back().kernel == reduction.reducer->accumulate[index_of(type)];
  };
  if (takes(DType::F32)) return fold_for<float>(reduction.op->name);
  return takes(DType::F64) ? fold_for<double>(reduction.op->name) : nullptr;
}

void run_unit(const Plan& plan, const Row& row, const Pass& pass, int64_t unit,
              TileRunner& runner) {
  const int64_t extent = row.numel / row.groups, first = unit * kUnit;
  const int64_t count = std::min(kUnit, row.groups - first);
  double totals[kUnit];
  Progress progress{{}, totals, extent};
  char* const* const data = &plan.data[row.data];
  runner.bind(*row.code, pass, &plan.cells[row.cells]);
  runner.run(data, row.layout < 0 ? nullptr : &plan.layouts[row.layout], first * extent,
             (first + count) * extent, &progress);
  if (pass.reductions[0].op->name == "mean" && extent > 1) {
    for (int64_t g = 0; g < count; ++g) totals[g] /= extent;
  }
  // A conversion writes whole blocks, so it goes through a buffer.
  const DType to = row.code->scalar_outputs[0].port.dtype;
  double converted[kUnit];
  char* slots[] = {reinterpret_cast<char*>(converted), reinterpret_cast<char*>(totals)};
  kernels().convert[index_of(DType::F64)][index_of(to)]({.out = 0, .in = {1}}, slots, {0, count});
  std::memcpy(data[row.code->ports.size()] + first * size_of(to), converted, count * size_of(to));
}

}  // namespace

bool has_short_groups(const Row& row) {
  return row.groups > 1 && row.numel > 0 && row.numel <= kLongest * row.groups &&
         !row.code->draws && fold_for(row.code->passes[0]);
}

int reduce_short_groups(Plan& plan, std::span<const Row* const> rows) {
  std::map<const Code*, Pass> passes;
  Split split(rows.size());
  for (const Row* row : rows) {
    const Code& code = *row->code;
    const auto [known, is_new] = passes.try_emplace(&code, fastest_form(code.passes[0]));
    if (is_new) known->second.instructions.back().kernel = fold_for(code.passes[0]);
    ScalarRunner::of_this_thread().run(code.stages[0], &plan.cells[row->cells], code.cells.size());
    split.add((row->groups + kUnit - 1) / kUnit, row->numel * (known->second.cost + kStridedCost));
  }
  return split.run([&](Split::Position from, Split::Position to) {
    TileRunner runner;
    split.each(from, to, [&](size_t r, int64_t first, int64_t last) {
      for (const Pass& pass = passes.at(rows[r]->code); first < last; ++first)
        run_unit(plan, *rows[r], pass, first, runner);
    });
  });
}

}  // namespace foreach
