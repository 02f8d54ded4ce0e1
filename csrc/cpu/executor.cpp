// Alternates scalar stages, on the calling thread, with passes, on all threads.
#include "cpu/executor.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <utility>

#include "core/prefetch.h"
#include "cpu/loops.h"
#include "cpu/scalars.h"
#include "cpu/split.h"
#include "cpu/streaming.h"
#include "cpu/tiles.h"

namespace foreach {
namespace {

// Rows of different dtypes may differ in their number of passes. They line up at the end, so that
// no row writes before every row has been checked. This gives a row's own index, maybe negative.
int own_index(const Row& row, int passes_left) {
  return static_cast<int>(row.code->passes.size()) - passes_left;
}

void run_scalar_stage(Plan& plan, std::span<const Row> rows, int passes_left) {
  ScalarRunner& runner = ScalarRunner::of_this_thread();
  const Word* done = nullptr;
  const ScalarStage* last = nullptr;
  for (const Code* code = nullptr; const Row& row : rows) {
    // A code with no cells starts where the next one's do.
    if (std::exchange(code, row.code) != row.code) done = nullptr;
    Word* cells = plan.cells.data() + row.cells;
    if (cells == done && row.repeats && !row.code->divides_integers) continue;
    const int index = own_index(row, passes_left);
    if (index < 0) continue;
    const ScalarStage& stage = row.code->stages[index];
    if (stage.instructions.empty() && stage.divisors.empty()) {
      done = cells;
      continue;
    }
    if (index == 0 && row.repeats && done) {
      if (cells != done) std::copy_n(done, row.code->cells.size(), cells);
    } else if (cells != done) {
      runner.run(stage, cells, row.code->cells.size(), std::exchange(last, &stage) == &stage);
    }
    done = cells;
    for (int divisor : stage.divisors) {
      if (cells[divisor] == 0 && row.numel > 0) throw DivisionByZero{row.entry};
    }
  }
}

// Note [Deterministic reductions]
// An entry is reduced in pieces whose bounds depend on its size alone. Threads take whole pieces,
// and the partial results are merged in order. So neither the thread count nor the rest of the
// list can change a bit. The pieces grow with the entry, which bounds the memory for partials.
int64_t piece_of(int64_t numel, bool reduces) {
  constexpr int64_t kMaxPieces = 512, kLeast = 4 * kChunk;
  return reduces ? (numel / (kLeast * kMaxPieces) + 1) * kLeast : kChunk;
}

// What comes after element `end` of the first row, if it is dense and of the same code.
TileRunner::Stretch following(const Plan& plan, std::span<const Row> rows, int64_t end) {
  const bool goes_on = end < rows[0].numel;
  if (!goes_on && (rows.size() < 2 || rows[1].code != rows[0].code)) return {};
  const Row& row = rows[goes_on ? 0 : 1];
  if (row.layout >= 0) return {};
  return {&plan.data[row.data], goes_on ? end : 0, row.numel};
}

// One pass over all rows.
class Sweep {
 public:
  Sweep(Plan& plan, std::span<const Row> rows, int passes_left)
      : plan_(plan), rows_(rows), passes_left_(passes_left), split_(rows.size()) {}

  // Returns how many threads took part.
  int run() {
    int64_t bytes = 0;
    size_t partial_count = 0;
    each_run(0, rows_.size(), [&](const Pass* pass, size_t first, size_t last) {
      const int cost = pass ? pass->cost : 0, width = pass ? streaming::weight(*pass) : 0;
      const size_t reductions = pass ? pass->reductions.size() : 0;
      if (reductions) first_partials_.resize(rows_.size());
      for (size_t r = first; r < last; ++r) {
        const int64_t numel = pass ? rows_[r].numel : 0, piece = piece_of(numel, reductions);
        const int64_t pieces = numel <= piece ? numel > 0 : (numel + piece - 1) / piece;
        split_.add(pieces, numel * (cost + (rows_[r].layout < 0 ? 0 : kStridedCost)));
        bytes += numel * width;
        if (reductions)
          first_partials_[r] = std::exchange(partial_count, partial_count + pieces * reductions);
      }
    });
    partials_.resize(partial_count);
    const bool streams = bytes > streaming::kShareBytes * split_.shares();
    const int threads = split_.run([&](Position from, Position to) {
      TileRunner runner(streams);
      each_run(from.job, std::min(to.job + 1, rows_.size()),
               [&](const Pass* pass, size_t first, size_t last) {
                 if (pass)
                   run_rows(runner, *pass, std::max(from, {first, 0}), std::min(to, {last, 0}));
               });
    });
    each_run(0, first_partials_.size(), [&](const Pass* pass, size_t first, size_t last) {
      for (size_t r = 0; pass && r < pass->reductions.size(); ++r) finish(*pass, r, first, last);
    });
    return threads;
  }

 private:
  using Position = Split::Position;

  // Calls `visit(pass, first, last)` for each run of rows with one code, so that a small row
  // costs little more than its kernels. The pass is null for rows that have not started yet.
  void each_run(size_t begin, size_t end, auto visit) const {
    for (size_t first = begin, last = begin; first < end; first = last) {
      const Code* code = rows_[first].code;
      while (last < end && rows_[last].code == code) ++last;
      const int index = own_index(rows_[first], passes_left_);
      visit(index < 0 ? nullptr : &fastest_form(code->passes[index]), first, last);
    }
  }

  void run_rows(TileRunner& runner, const Pass& pass, Position from, Position to) {
    const std::span<const Row> rows = rows_;
    const Code& code = *rows[from.job].code;
    const size_t reductions = pass.reductions.size(), ports = code.ports.size();
    const bool prefetches_tiles = pass.instructions.size() > 1;
    char* const* const data = plan_.data.data();
    const Word* const cells = plan_.cells.data();
    split_.each(from, to, [&](size_t r, int64_t first, int64_t last) {
      const Row& row = rows[r];
      // The hardware cannot guess where the next tensor lies.
      for (size_t port = 0; r + kRowsAhead < to.job && port < ports; ++port)
        prefetch(data[rows[r + kRowsAhead].data + port], 256);
      const Layout* layout = row.layout < 0 ? nullptr : &plan_.layouts[row.layout];
      const int64_t piece = piece_of(row.numel, reductions), step = reductions ? 1 : last - first;
      runner.bind(code, pass, cells + row.cells);
      for (int64_t p = first; p < last; p += step) {
        const int64_t end = std::min((p + step) * piece, row.numel);
        if (prefetches_tiles) runner.expect(following(plan_, rows.subspan(r), end));
        runner.run(data + row.data, layout, p * piece, end,
                   reductions ? &partials_[first_partials_[r] + p * reductions] : nullptr);
      }
    });
  }

  void finish(const Pass& pass, size_t index, size_t first, size_t last) {
    const Pass::Reduction reduction = pass.reductions[index];
    for (size_t r = first; r < last; ++r) {
      const int64_t numel = rows_[r].numel;
      Word* const cells = plan_.cells.data() + rows_[r].cells;
      const double parameter = parameter_of(reduction, cells);
      Partial nothing;
      Partial& total = numel ? partials_[first_partials_[r] + index] : nothing;
      for (size_t piece = 1; total.count < numel; ++piece)
        reduction.reducer->merge(total, (&total)[piece * pass.reductions.size()], parameter);
      cells[reduction.result] = reduction.reducer->finish(total, parameter);
    }
  }

  static constexpr size_t kRowsAhead = 3;

  Plan& plan_;
  const std::span<const Row> rows_;
  const int passes_left_;
  Split split_;
  std::vector<size_t> first_partials_;  // by row; empty if none reduces
  std::vector<Partial> partials_;
};

void store_scalars(const Plan& plan, std::span<const Row> rows) {
  for (const Row& row : rows) {
    char* const* to = plan.data.data() + row.data + row.code->ports.size();
    for (const auto& [port, cell] : row.code->scalar_outputs) {
      copy_scalar(*to++, &plan.cells[row.cells + cell], port.dtype);
    }
  }
}

// The first rows that the cache can keep from one pass to the next, and at least one.
std::span<const Row> first_batch(std::span<const Row> rows) {
  constexpr int64_t kThreadBytes = 4 << 20;
  int64_t room = kThreadBytes * at::get_num_threads();
  size_t count = 0;
  for (const Row& row : rows) {
    if (!row.code->passes.empty()) room -= row.numel * row.code->passes.back().bytes;
    if (room < 0 && count > 0) break;
    ++count;
  }
  return rows.first(count);
}

}  // namespace

int execute(Plan& plan, std::span<const Row> rows) {
  size_t passes = 0;
  bool has_scalar_outputs = false, checks_divisors = false;
  for (const Code* last = nullptr; const Row& row : rows) {
    if (std::exchange(last, row.code) == row.code) continue;
    passes = std::max(passes, last->passes.size());
    has_scalar_outputs |= !last->scalar_outputs.empty();
    checks_divisors |= last->divides_integers;
  }
  int threads = 1;
  // Later passes read what the first did, so they follow it closely, unless it can still fail.
  for (std::span<const Row> rest = rows, batch; !rest.empty(); rest = rest.subspan(batch.size())) {
    batch = passes > 1 && !checks_divisors ? first_batch(rest) : rest;
    for (int left = passes; left > 0; --left) {
      run_scalar_stage(plan, batch, left);
      threads = std::max(threads, Sweep(plan, batch, left).run());
    }
  }
  if (has_scalar_outputs || checks_divisors) {
    run_scalar_stage(plan, rows, 0);
    store_scalars(plan, rows);
  }
  return threads;
}

}  // namespace foreach
