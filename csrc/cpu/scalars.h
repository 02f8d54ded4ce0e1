// Runs a scalar stage on the cells of one entry.
#pragma once

#include <bit>
#include <cstring>

#include "cpu/code.h"

namespace foreach {

// Scalars go through the same kernels as tiles, as the first lane of a single vector.
class ScalarRunner {
 public:
  void run(const ScalarStage& stage, Word* cells, size_t count) {
    if (stage.instructions.empty()) return;
    if (vectors_.size() < count) {
      vectors_.resize(count);
      slots_.resize(count);
      for (size_t c = 0; c < count; ++c) slots_[c] = vectors_[c].bytes;
    }
    for (size_t c = 0; c < count; ++c) std::memcpy(slots_[c], cells + c, sizeof(Word));
    for (const Instruction& ins : stage.instructions) ins.kernel(ins, slots_.data(), {0, 1});
    for (size_t c = 0; c < count; ++c) std::memcpy(cells + c, slots_[c], sizeof(Word));
  }

  static ScalarRunner& of_this_thread() {
    thread_local ScalarRunner runner;
    return runner;
  }

 private:
  std::vector<Cell> vectors_;
  std::vector<char*> slots_;
};

inline double parameter_of(const Pass::Reduction& reduction, const Word* cells) {
  return reduction.parameter < 0 ? 0 : std::bit_cast<double>(cells[reduction.parameter]);
}

}  // namespace foreach
