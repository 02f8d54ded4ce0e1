// A registry by source text, and the rule for when a compile will pay.
#include "cpu/loops.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <unistd.h>

#include <mutex>

#include "core/weak_table.h"
#include "cpu/library.h"

namespace foreach {
namespace {

// A compile takes about a second of one core, and a loop saves up to half of a pass's time.
constexpr double kSecondsWorthCompiling = 1, kSecondsWorthLookingUp = 0.005;

std::recursive_mutex mutex;
auto& known = *new WeakTable<Loop>;
auto& compiled = *new std::vector<std::shared_ptr<Loop>>;  // no library is ever unloaded

}  // namespace

std::shared_ptr<Loop> Loop::of(const std::string& source) {
  const std::lock_guard lock(mutex);
  static bool has_started = false;
  if (!std::exchange(has_started, true)) {
    const std::string built_in = library_path("loops", instruction_set());
    if (access(built_in.c_str(), F_OK) == 0) load(built_in, "built in");
  }
  if (auto found = known.find(source)) return found;
  Loop* const loop = new Loop(source);
  return known.add(loop->source, std::unique_ptr<Loop>(loop));
}

void Loop::load(const std::string& path, const std::string& origin) {
  void* const handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto* entry = static_cast<CompiledLoop*>(handle ? dlsym(handle, "foreach_loops") : nullptr);
  TORCH_CHECK(entry, dlerror());
  const std::lock_guard lock(mutex);
  for (; entry->source; ++entry) {
    const std::shared_ptr<Loop> loop = of(entry->source);
    loop->set_note(origin);
    if (!loop->kernels.exchange(entry->kernels)) compiled.push_back(loop);
  }
}

std::vector<std::string> Loop::missing() {
  std::vector<std::string> sources;
  for (const std::shared_ptr<Loop>& loop : known.all()) {
    if (!loop->kernels) sources.push_back(loop->source);
  }
  return sources;
}

Loop::Wish Loop::spend(double seconds) {
  const std::lock_guard lock(mutex);
  seconds_ += seconds;
  const Wish wish = seconds_ >= kSecondsWorthCompiling   ? Wish::Compiled
                    : seconds_ >= kSecondsWorthLookingUp ? Wish::FromCache
                                                         : Wish::Nothing;
  if (wish == wished_ && (wish != Wish::Compiled || process_ == getpid())) return Wish::Nothing;
  process_ = getpid();
  return wished_ = wish;
}

std::string Loop::note() const {
  const std::lock_guard lock(mutex);
  return note_;
}

void Loop::set_note(std::string note) {
  const std::lock_guard lock(mutex);
  note_ = std::move(note);
}

bool Looped::fill() {
  const std::lock_guard lock(mutex);
  for (const Kernel* next = loop->kernels; Instruction& ins : pass_.instructions) {
    if (!ins.kernel) ins.kernel = *next++;
  }
  return is_ready_ = true;
}

}  // namespace foreach
