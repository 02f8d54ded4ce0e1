// Replaces all the steps of a pass with one kernel, where the library has one for them.
#pragma once

#include <optional>

#include "cpu/schedule.h"

namespace foreach {

// For steps whose stores have been placed. The result may write to ports among its inputs.
std::optional<Step> as_one_kernel(std::vector<Step> steps);

}  // namespace foreach
