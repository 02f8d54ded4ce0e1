// Shares the work of a whole list evenly between threads, in one parallel region.
#pragma once

#include <c10/util/FunctionRef.h>

#include <stddef.h>
#include <algorithm>
#include <cstdint>
#include <vector>

namespace foreach {

// Costs are in sixteenths of a nanosecond, roughly.
inline constexpr int64_t kRowCost = 400;         // of starting on an entry
inline constexpr int64_t kHandOverCost = 2000;   // of moving its row to another core's cache
inline constexpr int64_t kStridedCost = 8;       // of gathering an element
inline constexpr int64_t kThreadWork = 100'000;  // the least that pays for waking a thread

// Past so many jobs a list has left this core's cache, so handing them over costs nothing.
inline constexpr size_t kCachedJobs = 8192;

// A sequence of jobs, each a number of equal units. Cuts fall between units, inside jobs too.
class Split {
 public:
  struct Position {
    size_t job;
    int64_t unit;

    auto operator<=>(const Position&) const = default;
  };

  explicit Split(size_t jobs) { jobs_.reserve(jobs); }

  void add(int64_t units, int64_t cost) {
    jobs_.push_back({total_, units});
    total_ += cost + kRowCost;
    shareable_ +=
        jobs_.size() > kCachedJobs ? cost + kRowCost : std::max<int64_t>(cost - kHandOverCost, 0);
  }

  // How many threads the work pays for.
  int shares() const;

  // Where share number `share` of `shares` starts. Share `shares` starts at the end.
  Position start(int share, int shares) const;

  // Calls `work(from, to)` once for each share, and returns how many threads took part.
  int run(c10::function_ref<void(Position, Position)> work) const;

  // Calls `visit(job, first unit, last unit)` for each job that has units in [from, to).
  void each(Position from, Position to, auto visit) const {
    for (size_t job = from.job; job <= to.job && job < jobs_.size(); ++job) {
      const int64_t first = job == from.job ? from.unit : 0;
      const int64_t last = job == to.job ? to.unit : jobs_[job].units;
      if (first < last) visit(job, first, last);
    }
  }

 private:
  struct Job {
    int64_t cost_before;
    int64_t units;
  };
  std::vector<Job> jobs_;
  int64_t total_ = 0;
  int64_t shareable_ = 0;  // what other threads could take over at a gain
};

}  // namespace foreach
