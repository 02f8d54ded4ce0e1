// Runs the rows of a plan, which must not depend on each other.
#pragma once

#include <span>

#include "cpu/plan.h"

namespace foreach {

// Thrown before the rows have written anything.
struct DivisionByZero {
  size_t entry;
};

// Returns the largest number of threads that shared a pass.
int execute(Plan& plan, std::span<const Row> rows);

// The same for rows whose one reduction runs over some dimensions only.
int execute_groups(Plan& plan, std::span<const Row> rows);

}  // namespace foreach
