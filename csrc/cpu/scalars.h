// Runs a scalar stage on the cells of one entry.
#pragma once

#include <bit>
#include <cstring>
#include <utility>

#include "cpu/code.h"

namespace foreach {

// Scalars go through the same kernels as tiles, as the first lane of a single vector.
class ScalarRunner {
 public:
  // If this stage is the one that it ran last, `repeats` lets it compute only what has changed,
  // such as what follows from a rate that each entry has its own of.
  void run(const ScalarStage& stage, Word* cells, size_t count, bool repeats = false) {
    if (stage.instructions.empty()) return;
    if (vectors_.size() < count) {
      vectors_.resize(count), slots_.resize(count), given_.resize(count), changed_.resize(count);
      for (size_t c = 0; c < count; ++c) slots_[c] = vectors_[c].bytes;
    }
    for (size_t c = 0; c < count; ++c) {
      changed_[c] = std::exchange(given_[c], cells[c]) != cells[c] || !repeats;
      if (changed_[c]) std::memcpy(slots_[c], cells + c, sizeof(Word));
    }
    for (const Instruction& ins : stage.instructions) {
      char changed = changed_[ins.out];
      for (int k = 0; k < ins.arity; ++k) changed |= changed_[ins.in[k]];
      if ((changed_[ins.out] = changed)) ins.kernel(ins, slots_.data(), {0, 1});
      std::memcpy(cells + ins.out, slots_[ins.out], sizeof(Word));
    }
  }

  static ScalarRunner& of_this_thread() {
    thread_local ScalarRunner runner;
    return runner;
  }

 private:
  std::vector<Cell> vectors_;
  std::vector<char*> slots_;
  std::vector<Word> given_;
  std::vector<char> changed_;
};

inline double parameter_of(const Pass::Reduction& reduction, const Word* cells) {
  return reduction.parameter < 0 ? 0 : std::bit_cast<double>(cells[reduction.parameter]);
}

}  // namespace foreach
