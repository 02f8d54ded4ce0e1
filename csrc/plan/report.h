// What fe.explain() records.
#pragma once

#include <string>
#include <vector>

namespace foreach {

struct CallReport {
  struct Entry {
    const char* path;
    const char* reason;
  };
  struct Pass {
    const char* form;
    std::string reason;
  };
  std::string name;
  int threads;
  std::vector<Entry> entries;
  std::vector<Pass> passes;
};

// Where this thread's calls are recorded, or null.
inline thread_local std::vector<CallReport>* active_report = nullptr;

}  // namespace foreach
