// Runs a planned call: native rows on the executor, the rest in PyTorch, in an order that gives
// what the loop would.
#include "plan/run.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "cpu/executor.h"
#include "plan/errors.h"
#include "plan/gather.h"
#include "plan/host.h"
#include "plan/report.h"

namespace foreach {
namespace {

// A bump is an atomic write, which lets no other cache miss overlap with its own two.
void bump_versions(c10::TensorImpl* const* tensors, std::span<const Row> rows) {
  static_assert(sizeof(c10::VariableVersion) == sizeof(void*));  // the counter's address
  constexpr size_t kAhead = 12;
  const auto handle = [&](size_t r) { return &tensors[rows[r].entry]->version_counter(); };
  for (size_t r = 0; r < rows.size(); ++r) {
    if (r + 2 * kAhead < rows.size()) {
      prefetch(handle(r + 2 * kAhead));
      prefetch(*reinterpret_cast<void* const*>(handle(r + kAhead)));
    }
    tensors[rows[r].entry]->bump_version();
  }
}

class Run {
 public:
  explicit Run(const Call& call) : call_(call), graph_(call.graph), planned_(plan_call(call)) {}

  Results finish() && {
    if (graph_.gather != Graph::Gather::None && !planned_.handed.empty()) {
      return Host::instance->delegate("gather", call_);
    }
    if (!planned_.handed.empty()) handover_ = Host::instance->hand_over(call_, planned_.handed);
    if (graph_.written.empty() || (planned_.handed.empty() && planned_.ordered.empty())) {
      run_handed(0, planned_.handed.size());
      run_rows(planned_.plan.rows);
    } else {
      run_in_order_or_undo();
    }
    if (active_report) report();
    if (graph_.gather != Graph::Gather::None) return {{gather_results(graph_, planned_)}};
    return std::move(planned_.results);
  }

 private:
  void run_rows(std::span<const Row> rows) {
    if (rows.empty()) return;
    int64_t elements = 0;
    for (const Row& row : rows) elements += row.numel;
    const auto work = [&] {
      threads_ = std::max(threads_, (graph_.dims ? execute_groups : execute)(planned_.plan, rows));
    };
    try {
      Host::instance->run(elements, work);
    } catch (const DivisionByZero& error) {
      fail(graph_.name, "ZeroDivisionError: entry ", error.entry, " divides an integer by zero");
    }
    for (int argument : graph_.written)
      bump_versions(call_.arguments[argument].tensors.data(), rows);
  }

  void run_handed(size_t first, size_t last) {
    if (first == last) return;
    Results results = handover_(first, last);
    for (size_t output = 0; output < results.size(); ++output) {
      for (size_t i = first; i < last; ++i) {
        planned_.results.at(output)[planned_.handed[i].entry] =
            std::move(results[output].at(i - first));
      }
    }
  }

  // Cuts the list into stretches that are all handed over, or native with at most one entry that
  // shares memory. Each stretch is free to run in parallel.
  void run_in_order() {
    const std::span<const Row> rows = planned_.plan.rows;
    const std::vector<HandedEntry>& handed = planned_.handed;
    for (size_t entry = 0, r = 0, h = 0; entry < call_.entries;) {
      const size_t first_handed = h, first_row = r;
      for (; h < handed.size() && handed[h].entry == entry; ++entry) ++h;
      run_handed(first_handed, h);
      for (int sharing = 0; r < rows.size() && rows[r].entry == entry; ++entry, ++r) {
        if ((sharing += is_ordered(entry)) > 1) break;
      }
      run_rows(rows.subspan(first_row, r - first_row));
    }
  }

  // An integer divisor may turn zero through an earlier entry's write, which no check can foresee.
  void run_in_order_or_undo() {
    const auto divides = [](const Row& row) { return row.program->divides_integers; };
    if (std::ranges::none_of(planned_.plan.rows, divides)) return run_in_order();
    const c10::NoGradGuard no_grad;
    std::vector<std::pair<at::Tensor, at::Tensor>> backups;
    for (int argument : graph_.written) {
      for (c10::TensorImpl* written : call_.arguments[argument].tensors) {
        const at::Tensor tensor = own(written);
        backups.emplace_back(tensor, tensor.clone());
      }
    }
    try {
      run_in_order();
    } catch (...) {
      for (const auto& [tensor, backup] : backups) tensor.copy_(backup);
      throw;
    }
  }

  bool is_ordered(size_t entry) const {
    return !planned_.ordered.empty() && planned_.ordered[entry];
  }

  void report() const {
    CallReport& report = active_report->emplace_back(CallReport{graph_.name, threads_});
    report.entries.resize(call_.entries, {"dense", ""});
    for (const Row& row : planned_.plan.rows) {
      const auto& ports = row.program->ports;
      const auto differs = [&](const Port& port) {
        return !port.fresh && port.dtype != ports[0].dtype;
      };
      if (is_ordered(row.entry)) {
        report.entries[row.entry] = {"ordered", "it shares memory with another entry"};
      } else if (row.layout >= 0) {
        report.entries[row.entry] = {"tiled", "strided or broadcast"};
      } else if (std::ranges::any_of(ports, differs)) {
        report.entries[row.entry] = {"tiled", "mixed dtypes"};
      }
    }
    for (const auto [entry, reason] : planned_.handed) report.entries[entry] = {"pytorch", reason};
  }

  const Call& call_;
  const Graph& graph_;
  PlannedCall planned_;
  Host::Handover handover_;
  int threads_ = 0;
};

}  // namespace

Results run(const Call& call) { return Run(call).finish(); }

Results differentiate(const Call& call) {
  if (!call.graph.written.empty()) plan_call(call);  // only to raise before anything is written
  return Host::instance->delegate("differentiate", call);
}

}  // namespace foreach
