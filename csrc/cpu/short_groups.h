// Reductions over dimensions with so few elements that starting on each group would be most of the
// work. One sweep goes through many groups, and a kernel of its own ends each where it must.
#pragma once

#include <span>

#include "cpu/plan.h"

namespace foreach {

bool has_short_groups(const Row& row);

// For rows that do. Returns the number of threads.
int reduce_short_groups(Plan& plan, std::span<const Row* const> rows);

}  // namespace foreach
