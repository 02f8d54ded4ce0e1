// Reductions over some dimensions. The plan walks the reduced ones first, so each result comes
// from a group of consecutive elements, and the ordinary reducers serve.
#include <algorithm>

#include "cpu/executor.h"
#include "cpu/library.h"
#include "cpu/loops.h"
#include "cpu/scalars.h"
#include "cpu/short_groups.h"
#include "cpu/split.h"
#include "cpu/strided.h"
#include "cpu/sums.h"
#include "cpu/tiles.h"

namespace foreach {
namespace {

// A unit of work is one piece of each group in a panel of neighbouring groups.
// Piece bounds depend on the shape alone; see Note [Deterministic reductions].
class GroupedRow {
 public:
  GroupedRow(Plan& plan, const Row& row)
      : code_(*row.code),
        pass_(fastest_form(code_.passes[0])),
        reducer_(*pass_.reductions[0].reducer),
        layout_(row.layout < 0 ? nullptr : &plan.layouts[row.layout]),
        data_(&plan.data[row.data]),
        cells_(&plan.cells[row.cells]),
        groups_(row.groups),
        extent_(row.groups ? row.numel / row.groups : 0),
        pieces_(std::max<int64_t>(1, (extent_ + kPiece - 1) / kPiece)),
        partials_(pieces_ > 1 ? pieces_ * groups_ : 0) {
    ScalarRunner::of_this_thread().run(code_.stages[0], cells_, code_.cells.size());
    parameter_ = parameter_of(pass_.reductions[0], cells_);
  }

  int64_t units() const { return (groups_ + kMaxGroups - 1) / kMaxGroups * pieces_; }
  int64_t cost() const {
    return groups_ * (kRowCost + extent_ * (pass_.cost + (layout_ ? kStridedCost : 0)));
  }

  void run_unit(int64_t unit, TileRunner& runner, std::vector<char>& panel) {
    const int64_t first = unit / pieces_ * kMaxGroups, piece = unit % pieces_;
    const int count = std::min<int64_t>(kMaxGroups, groups_ - first);
    const int64_t begin = piece * kPiece, end = std::min(begin + kPiece, extent_);
    const int64_t step = layout_ ? kTile : kPiece;
    const size_t ports = code_.ports.size();
    if (layout_) panel.resize(ports * kMaxGroups * kPitch);
    runner.bind(code_, pass_, cells_);

    Partial totals[kMaxGroups];
    char* bases[kMaxArguments];
    for (int64_t at = begin; at < end; at += step) {
      const Span span{at, std::min(step, end - at)};
      for (const Pass::Access& access : pass_.accesses) {
        if (!layout_) break;
        StridedPort{*layout_, access.port, data_[access.port], access.size}.gather_groups(
            span, first, count, extent_, &panel[access.port * kMaxGroups * kPitch], kPitch);
      }
      for (int g = 0; g < count; ++g) {
        for (const auto [port, size, reads, writes, packed] : pass_.accesses) {
          bases[port] = layout_ ? &panel[(port * kMaxGroups + g) * kPitch] - at * size
                                : data_[port] + (first + g) * extent_ * size;
        }
        runner.run(bases, nullptr, at, at + span.count, &totals[g]);
      }
    }
    for (int g = 0; g < count; ++g) {
      if (pieces_ == 1) {
        store(first + g, totals[g]);
      } else {
        partials_[(first + g) * pieces_ + piece] = totals[g];
      }
    }
  }

  void merge_pieces() {
    for (int64_t group = 0; pieces_ > 1 && group < groups_; ++group) {
      Partial total;
      for (int64_t piece = 0; piece < pieces_; ++piece) {
        reducer_.merge(total, partials_[group * pieces_ + piece], parameter_);
      }
      store(group, total);
    }
  }

 private:
  static constexpr int64_t kPiece = 8 * kChunk;
  static constexpr int64_t kPitch = kTile * 8 + 64;  // the extra line spreads rows over cache sets

  void store(int64_t group, const Partial& total) const {
    const DType from = pass_.reductions[0].type, to = code_.scalar_outputs[0].port.dtype;
    Word word = reducer_.finish(total, parameter_);
    char* slots[] = {data_[code_.ports.size()] + group * size_of(to),
                     reinterpret_cast<char*>(&word)};
    kernels().convert[index_of(from)][index_of(to)]({.out = 0, .in = {1}}, slots, {0, 1});
  }

  const Code& code_;
  const Pass& pass_;
  const Reducer& reducer_;
  const Layout* layout_;
  char* const* data_;
  Word* cells_;
  int64_t groups_, extent_, pieces_;
  std::vector<Partial> partials_;
  double parameter_;
};

}  // namespace

int execute_groups(Plan& plan, std::span<const Row> rows) {
  std::vector<GroupedRow> jobs;
  jobs.reserve(rows.size());
  Split split(rows.size());
  std::vector<const Row*> sums, brief;
  for (const Row& row : rows) {
    if (const bool is_sum = sums_columns(plan, row); is_sum || has_short_groups(row)) {
      (is_sum ? sums : brief).push_back(&row);
      continue;
    }
    const GroupedRow& job = jobs.emplace_back(plan, row);
    split.add(job.units(), job.cost());
  }
  const int threads = split.run([&](Split::Position from, Split::Position to) {
    TileRunner runner;
    std::vector<char> panel;
    split.each(from, to, [&](size_t job, int64_t first, int64_t last) {
      for (int64_t unit = first; unit < last; ++unit) jobs[job].run_unit(unit, runner, panel);
    });
  });
  for (GroupedRow& job : jobs) job.merge_pieces();
  return std::max({threads, sum_columns(plan, sums), reduce_short_groups(plan, brief)});
}

}  // namespace foreach
