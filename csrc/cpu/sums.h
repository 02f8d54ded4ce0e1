// Sums and means over outer dimensions, which read whole rows and keep a total for each column.
#pragma once

#include <span>

#include "cpu/plan.h"

namespace foreach {

// Whether the row is such a sum, and its columns follow each other in memory.
bool sums_columns(const Plan& plan, const Row& row);

// For rows that do. Returns the number of threads.
int sum_columns(const Plan& plan, std::span<const Row* const> rows);

}  // namespace foreach
