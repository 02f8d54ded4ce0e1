// Checks every entry of a call and decides how it runs. Nothing is written here.
#pragma once

#include "core/plan.h"
#include "plan/call.h"

namespace foreach {

struct HandedEntry {
  size_t entry;
  const char* reason;
};

struct PlannedCall {
  Plan plan;
  std::vector<HandedEntry> handed;  // left to PyTorch, in list order
  std::vector<bool> ordered;        // by entry; empty if none shares memory with another
  Results results;
  std::vector<Word> gathered;  // by entry, for a graph that stacks or totals
};

PlannedCall plan_call(const Call& call);

}  // namespace foreach
