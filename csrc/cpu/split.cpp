// Where the cuts fall, and how many threads they are for.
#include "cpu/split.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <cmath>

#include "cpu/threads.h"

namespace foreach {

Split::Position Split::start(int share, int shares) const {
  if (share == shares || jobs_.empty()) return {jobs_.size(), 0};
  const int64_t target = total_ / shares * share;
  const auto next = std::ranges::upper_bound(jobs_, target, {}, &Job::cost_before);
  const Job& job = next[-1];
  const int64_t cost = (next == jobs_.end() ? total_ : next->cost_before) - job.cost_before;
  const double part = static_cast<double>(target - job.cost_before) / cost;
  return {static_cast<size_t>(&job - jobs_.data()), std::llround(part * job.units)};
}

int Split::shares() const {
  if (shareable_ < 2 * kThreadWork) return 1;
  return std::min<int64_t>(shareable_ / kThreadWork, at::get_num_threads());
}

int Split::run(c10::function_ref<void(Position, Position)> work) const {
  const int shares = this->shares();
  if (shares == 1) {
    work({0, 0}, {jobs_.size(), 0});
    return 1;
  }
  // Shares are static, so a core meets the same data in every call and may find it in its cache.
  std::atomic<int> threads = 0;
  parallel_for(shares, 1, [&](int64_t first, int64_t last) {
    ++threads;
    work(start(first, shares), start(last, shares));
  });
  return threads;
}

}  // namespace foreach
