// The loop generator: prints the steps of a pass as C++ that keeps their values in registers.
//
// Note [Loops]
// Each run of cheap steps becomes one loop, which calls the functors that their tile kernels call.
// Reductions, and functions that are calls into Sleef or MKL, stay as kernels between the loops, on
// the same tiles. So a pass gives the same bits either way. The text holds only names from the op
// table, dtypes and slot numbers.
#pragma once

#include "cpu/schedule.h"

namespace foreach {

// Takes a pass whose instructions are these steps. Null if there is no run to print.
std::shared_ptr<Looped> print_loops(const std::vector<Step>& steps, const Pass& pass);

}  // namespace foreach
