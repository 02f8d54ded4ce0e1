// Times the passes that are still on tiles, and asks the host for their loops once that will pay.
#pragma once

#include <chrono>
#include <span>

#include "cpu/loops.h"
#include "cpu/plan.h"
#include "plan/report.h"

namespace foreach {

class WaitingPasses {
 public:
  // Call it just before the rows run. With TORCH_FOREACH_JIT=wait it compiles their loops now.
  explicit WaitingPasses(std::span<const Row> rows);

  // And this just after.
  void finish();

  // Adds how each of their passes runs.
  void describe(std::vector<CallReport::Pass>& passes) const;

 private:
  c10::SmallVector<const Code*, 4> codes_;
  c10::SmallVector<Loop*, 4> waiting_;
  bool is_off_ = false;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace foreach
