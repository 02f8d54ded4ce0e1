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
  std::string name;
  int threads;
  std::vector<Entry> entries;
};

// Where this thread's calls are recorded, or null.
inline thread_local std::vector<CallReport>* active_report = nullptr;

}  // namespace foreach
