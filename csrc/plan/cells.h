// Reads each entry's scalars into the plan. A row with those of the last one shares its cells, so
// that the scalar stage usually runs once for the whole list.
#pragma once

#include "cpu/plan.h"
#include "plan/call.h"

namespace foreach {

// Raises if one of the entry's numbers is out of range.
void check_numbers(const Call& call, const Interface& program, size_t entry);

Word read_scalar(const Call& call, const Port& port, size_t entry);

class CellReader {
 public:
  CellReader(const Call& call, Plan& plan) : call_(call), plan_(plan) {}

  void set_code(const Code& code);

  // Whether the code has a scalar with a value for each entry.
  bool varies() const { return !own_.empty(); }

  // Sets `cells` and `repeats` in the plan's last row.
  void add(Row& row);

  // Copies the last row's cells for this many more. Rows that reduce cannot share theirs, which
  // receive the results.
  void repeat(size_t rows);

  // Reads again, into cells of its own, those of the row's scalars that an earlier entry may write.
  void refresh(Row& row);

 private:
  Word read(const Port& port, size_t entry) const { return read_scalar(call_, port, entry); }
  void read_all(Row& row);

  const Call& call_;
  Plan& plan_;
  const Code* code_ = nullptr;
  c10::SmallVector<ScalarPort, 4> own_;
};

}  // namespace foreach
