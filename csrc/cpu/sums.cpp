// A unit of work is a piece of the rows of a panel of columns. Totals are in 64 bits, and the
// pieces depend on the shape alone; see Note [Deterministic reductions].
#include "cpu/sums.h"

#include <algorithm>

#include "cpu/library.h"
#include "cpu/split.h"
#include "cpu/strided.h"
#include "ops/op.h"

namespace foreach {
namespace {

constexpr int64_t kColumns = 2048, kRows = 256, kLeastColumns = 8;

// The first dimension of the walk that is not summed, or 0 if some dimension is summed in part.
size_t first_kept(const Layout& layout, int64_t extent) {
  size_t dim = 0;
  int64_t covered = 1;
  while (covered < extent) covered *= layout.sizes[dim++];
  return covered == extent ? dim : 0;
}

class Sums {
 public:
  Sums(const Plan& plan, const Row& row)
      : code_(*row.code),
        from_{plan.layouts[row.layout], 0, plan.data[row.data], size_of(code_.ports[0].dtype)},
        to_(plan.data[row.data + 1]),
        groups_(row.groups),
        extent_(row.numel / row.groups),
        width_(from_.layout.sizes[first_kept(from_.layout, extent_)]),
        panels_((width_ + kColumns - 1) / kColumns),
        rows_(kRows * std::max<int64_t>(1, kColumns / 4 / width_)),
        pieces_((extent_ + rows_ - 1) / rows_),
        partials_(pieces_ > 1 ? pieces_ * groups_ + kBlock : 0) {}

  int64_t units() const { return groups_ / width_ * panels_ * pieces_; }
  int64_t cost() const { return 2 * groups_ * (extent_ + 4); }

  void run_unit(int64_t unit) {
    const int64_t piece = unit % pieces_, panel = unit / pieces_, left = panel % panels_ * kColumns;
    const int64_t first = panel / panels_ * width_ + left,
                  count = std::min(kColumns, width_ - left);
    double own[kColumns];
    double* const totals = pieces_ > 1 ? &partials_[piece * groups_ + first] : own;
    std::fill_n(totals, count, 0);
    const auto add = kernels().add_rows[index_of(code_.ports[0].dtype)];
    const int64_t run = from_.layout.sizes[0], pitch = from_.layout.strides[0];
    for (int64_t at = piece * rows_, end = std::min(at + rows_, extent_), rows; at < end;
         at += rows) {
      rows = std::min(end - at, run - at % run);
      add(totals, {from_.base + from_.offset(first * extent_ + at), from_.size, pitch}, count,
          rows);
    }
    if (pieces_ == 1) store(first, totals, count);
  }

  void merge_pieces() {
    for (int64_t piece = 1; piece < pieces_; ++piece) {
      for (int64_t g = 0; g < groups_; ++g) partials_[g] += partials_[piece * groups_ + g];
    }
    for (int64_t first = 0; pieces_ > 1 && first < groups_; first += kColumns)
      store(first, &partials_[first], std::min(kColumns, groups_ - first));
  }

 private:
  void store(int64_t first, double* totals, int64_t count) const {
    if (code_.passes[0].reductions[0].op->name == "mean") {
      for (int64_t g = 0; g < count; ++g) totals[g] /= extent_;
    }
    const DType dtype = code_.scalar_outputs[0].port.dtype;
    double rounded[kColumns];  // see Note [Whole blocks]
    char* slots[] = {reinterpret_cast<char*>(rounded), reinterpret_cast<char*>(totals)};
    kernels().convert[index_of(DType::F64)][index_of(dtype)]({.out = 0, .in = {1}}, slots,
                                                             {0, count});
    std::memcpy(to_ + first * size_of(dtype), rounded, count * size_of(dtype));
  }

  const Code& code_;
  StridedPort from_;
  char* to_;
  int64_t groups_, extent_, width_, panels_, rows_, pieces_;
  std::vector<double> partials_;  // by piece, then by column
};

}  // namespace

bool sums_columns(const Plan& plan, const Row& row) {
  const Pass& pass = row.code->passes[0];
  const std::string_view op = pass.reductions[0].op->name;
  const DType dtype = row.code->ports[0].dtype;
  if ((op != "sum" && op != "mean") || row.layout < 0 || row.code->ports.size() > 1 ||
      !kernels().add_rows[index_of(dtype)] || pass.reductions[0].type != DType::F64 ||
      !pass.reductions[0].reads_port)
    return false;
  const Layout& layout = plan.layouts[row.layout];
  const size_t kept = first_kept(layout, row.numel / row.groups);
  return kept > 0 && kept < layout.sizes.size() && layout.strides[kept] == size_of(dtype) &&
         layout.sizes[kept] >= kLeastColumns;
}

int sum_columns(const Plan& plan, std::span<const Row* const> rows) {
  std::vector<Sums> jobs;
  Split split(rows.size());
  for (const Row* row : rows) {
    const Sums& job = jobs.emplace_back(plan, *row);
    split.add(job.units(), job.cost());
  }
  const int threads = split.run([&](Split::Position from, Split::Position to) {
    split.each(from, to, [&](size_t job, int64_t first, int64_t last) {
      for (int64_t unit = first; unit < last; ++unit) jobs[job].run_unit(unit);
    });
  });
  for (Sums& job : jobs) job.merge_pieces();
  return threads;
}

}  // namespace foreach
