// The printed loops that this process knows, compiled or not; see Note [Loops].
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "cpu/code.h"

namespace foreach {

// The loops of one pass. Passes that print the same text share it. One that has no kernels is
// freed with the last of them.
class Loop {
 public:
  static std::shared_ptr<Loop> of(const std::string& source);

  // Takes the kernels of a compiled library. Raises if it cannot be loaded.
  static void load(const std::string& path, const std::string& origin);

  // The sources of those that have no kernels.
  static std::vector<std::string> missing();

  enum class Wish : int { Nothing, FromCache, Compiled };

  // Counts time that a pass has taken on tiles. Returns what has now become worth asking for.
  Wish spend(double seconds);

  // Where its kernels came from, or why there are none.
  std::string note() const;
  void set_note(std::string note);

  const std::string source;
  std::atomic<const Kernel*> kernels = nullptr;

 private:
  explicit Loop(std::string text) : source(std::move(text)) {}

  double seconds_ = 0;
  Wish wished_ = Wish::Nothing;
  int process_ = 0;  // that made the wish; a forked child has to make its own
  std::string note_ = "it has not run for long enough to repay a compile";
};

// A pass with loops in place of some of its instructions, which are blank until it is ready.
class Looped {
 public:
  Looped(std::shared_ptr<Loop> own, Pass pass) : loop(std::move(own)), pass_(std::move(pass)) {}

  // Null while the loops are not compiled.
  const Pass* pass() { return is_ready_ || (loop->kernels && fill()) ? &pass_ : nullptr; }

  const std::shared_ptr<Loop> loop;

 private:
  bool fill();

  Pass pass_;
  std::atomic<bool> is_ready_ = false;
};

// For tests, which compare tiles even with the loops that are built in.
inline std::atomic<bool> loops_are_used = true;

inline const Pass& fastest_form(const Pass& pass) {
  const Pass* looped = pass.looped && loops_are_used ? pass.looped->pass() : nullptr;
  return looped ? *looped : pass;
}

}  // namespace foreach
