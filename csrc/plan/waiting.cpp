// A call whose passes all have their loops, or need none, reads neither the clock nor the switch.
#include "plan/waiting.h"

#include <algorithm>
#include <cstdlib>

#include "plan/host.h"

namespace foreach {

WaitingPasses::WaitingPasses(std::span<const Row> rows) {
  for (const Code* last = nullptr; const Row& row : rows) {
    if (std::exchange(last, row.code) == row.code || std::ranges::count(codes_, last)) continue;
    for (const Pass& pass : codes_.emplace_back(last)->passes) {
      if (pass.looped && !pass.looped->loop->kernels) waiting_.push_back(pass.looped->loop.get());
    }
  }
  if (waiting_.empty()) return;
  const char* const variable = std::getenv("TORCH_FOREACH_JIT");
  const std::string_view mode = variable && *variable ? variable : "auto";
  TORCH_CHECK_VALUE(mode == "auto" || mode == "off" || mode == "wait",
                    "TORCH_FOREACH_JIT must be auto, off or wait, not '", mode, "'");
  is_off_ = mode == "off";
  for (Loop* loop : waiting_) {
    if (mode == "wait") Host::instance->want_loop(loop->source, true, true);
  }
  if (mode != "auto") waiting_.clear();
  start_ = std::chrono::steady_clock::now();
}

void WaitingPasses::finish() {
  if (waiting_.empty()) return;
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start_;
  for (Loop* loop : waiting_) {
    if (const Loop::Wish wish = loop->spend(taken.count() / waiting_.size());
        wish != Loop::Wish::Nothing)
      Host::instance->want_loop(loop->source, wish == Loop::Wish::Compiled, false);
  }
}

void WaitingPasses::describe(std::vector<CallReport::Pass>& passes) const {
  for (const Code* code : codes_) {
    for (const Pass& pass : code->passes) {
      if (pass.instructions.size() == 1) {
        passes.push_back({"loop", "it is one kernel"});
      } else if (!pass.looped) {
        passes.push_back({"tiles", "its kernels would gain nothing from being joined"});
      } else if (&fastest_form(pass) != &pass) {
        passes.push_back({"loop", pass.looped->loop->note()});
      } else {
        passes.push_back(
            {"tiles", is_off_ ? "TORCH_FOREACH_JIT is off" : pass.looped->loop->note()});
      }
    }
  }
}

}  // namespace foreach
