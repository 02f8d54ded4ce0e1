// Alternates scalar stages, on the calling thread, with passes, on all threads.
#include "cpu/executor.h"

#include <algorithm>

#include "core/prefetch.h"
#include "cpu/scalars.h"
#include "cpu/split.h"
#include "cpu/tiles.h"

namespace foreach {
namespace {

// Rows of different dtypes may differ in their number of passes. They line up at the end, so that
// no row writes before every row has been checked. This gives a row's own index, maybe negative.
int own_index(const Row& row, int passes_left) {
  return static_cast<int>(row.program->passes.size()) - passes_left;
}

void run_scalar_stage(Plan& plan, std::span<const Row> rows, int passes_left) {
  ScalarRunner& runner = ScalarRunner::of_this_thread();
  const Word* done = nullptr;
  for (const Row& row : rows) {
    const int index = own_index(row, passes_left);
    if (index < 0) continue;
    const ScalarStage& stage = row.program->stages[index];
    Word* cells = plan.cells.data() + row.cells;
    if (index == 0 && row.repeats && done) {
      if (cells != done) std::copy_n(done, row.program->cells.size(), cells);
    } else if (cells != done) {
      runner.run(stage, cells, row.program->cells.size());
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
int64_t piece_of(const Row& row, const Pass& pass) {
  constexpr int64_t kMaxPieces = 512;
  return pass.reductions.empty() ? kChunk : (row.numel / (kChunk * kMaxPieces) + 1) * kChunk;
}

// The hardware cannot guess where the next tensor lies.
void prefetch_start(const Plan& plan, const Row& row) {
  for (size_t port = 0; port < row.program->ports.size(); ++port) {
    prefetch(plan.data[row.data + port], std::min<int64_t>(row.numel * 4, 512));
  }
}

// What comes after element `end` of the first row, if it is dense and of the same program.
TileRunner::Stretch following(const Plan& plan, std::span<const Row> rows, int64_t end) {
  const bool goes_on = end < rows[0].numel;
  if (!goes_on && (rows.size() < 2 || rows[1].program != rows[0].program)) return {};
  const Row& row = rows[goes_on ? 0 : 1];
  if (row.layout >= 0) return {};
  return {&plan.data[row.data], goes_on ? end : 0, row.numel};
}

int run_pass(Plan& plan, std::span<const Row> rows, int passes_left) {
  struct Job {
    const Pass* pass;  // null for a row that has not started yet
    int64_t piece;
    size_t first_partial;
  };
  std::vector<Job> jobs;
  jobs.reserve(rows.size());
  Split split(rows.size());
  size_t partial_count = 0;
  for (const Row& row : rows) {
    const int index = own_index(row, passes_left);
    if (index < 0) {
      jobs.push_back({});
      split.add(0, 0);
      continue;
    }
    const Pass& pass = row.program->passes[index];
    const int64_t piece = piece_of(row, pass);
    const int64_t pieces = row.numel <= piece ? row.numel > 0 : (row.numel + piece - 1) / piece;
    jobs.emplace_back(&pass, piece, partial_count);
    split.add(pieces, row.numel * (pass.cost + (row.layout < 0 ? 0 : kStridedCost)));
    partial_count += pieces * pass.reductions.size();
  }

  std::vector<Partial> partials(partial_count);
  const int threads = split.run([&](Split::Position from, Split::Position to) {
    TileRunner runner;
    split.each(from, to, [&](size_t j, int64_t first, int64_t last) {
      const Row& row = rows[j];
      const auto [pass, piece, first_partial] = jobs[j];
      const Layout* layout = row.layout < 0 ? nullptr : &plan.layouts[row.layout];
      const size_t reductions = pass->reductions.size();
      const int64_t step = reductions ? 1 : last - first;
      if (j + 2 < rows.size()) prefetch_start(plan, rows[j + 2]);
      runner.bind(*row.program, *pass, plan.cells.data() + row.cells);
      for (int64_t p = first; p < last; p += step) {
        const int64_t end = std::min((p + step) * piece, row.numel);
        if (pass->code.size() > 1) runner.expect(following(plan, rows.subspan(j), end));
        runner.run(&plan.data[row.data], layout, p * piece, end,
                   partials.data() + first_partial + p * reductions);
      }
    });
  });

  for (size_t j = 0; j < rows.size(); ++j) {
    if (!jobs[j].pass) continue;
    Word* cells = plan.cells.data() + rows[j].cells;
    const auto& reductions = jobs[j].pass->reductions;
    for (size_t r = 0; r < reductions.size(); ++r) {
      const double parameter = parameter_of(reductions[r], cells);
      Partial total;
      for (size_t p = jobs[j].first_partial + r; total.count < rows[j].numel;
           p += reductions.size()) {
        reductions[r].reducer->merge(total, partials[p], parameter);
      }
      cells[reductions[r].result] = reductions[r].reducer->finish(total, parameter);
    }
  }
  return threads;
}

void store_scalars(const Plan& plan, std::span<const Row> rows) {
  for (const Row& row : rows) {
    char* const* to = plan.data.data() + row.data + row.program->ports.size();
    for (const auto& [port, cell] : row.program->scalar_outputs) {
      copy_scalar(*to++, &plan.cells[row.cells + cell], port.dtype);
    }
  }
}

}  // namespace

int execute(Plan& plan, std::span<const Row> rows) {
  size_t passes = 0;
  for (const Row& row : rows) passes = std::max(passes, row.program->passes.size());
  int threads = 1;
  for (int left = passes; left > 0; --left) {
    run_scalar_stage(plan, rows, left);
    threads = std::max(threads, run_pass(plan, rows, left));
  }
  run_scalar_stage(plan, rows, 0);
  store_scalars(plan, rows);
  return threads;
}

}  // namespace foreach
