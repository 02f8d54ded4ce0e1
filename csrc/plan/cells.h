// Reads each entry's scalars into the plan. A row with those of the last one shares its cells, so
// that the scalar stage usually runs once for the whole list.
#pragma once

#include "core/plan.h"
#include "plan/call.h"

namespace foreach {

class CellReader {
 public:
  CellReader(const Call& call, Plan& plan) : call_(call), plan_(plan) {}

  void set_program(const Program& program);

  // Whether the program has a scalar with a value for each entry.
  bool varies() const { return !own_.empty(); }

  // Sets `cells` and `repeats` in the plan's last row.
  void add(Row& row);

  // Copies the last row's cells for this many more. Rows that reduce cannot share theirs, which
  // receive the results.
  void repeat(size_t rows);

 private:
  Word read(const Port& port, size_t entry) const;
  void read_all(Row& row);

  const Call& call_;
  Plan& plan_;
  const Program* program_ = nullptr;
  c10::SmallVector<ScalarPort, 4> own_;
};

}  // namespace foreach
