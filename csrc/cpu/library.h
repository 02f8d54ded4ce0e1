// The kernel library for this machine; see Note [One library for each instruction set].
#pragma once

#include <string_view>

#include "core/kernel.h"

namespace foreach {

const KernelLibrary& kernels();

// "avx512", "avx2" or "baseline".
std::string_view instruction_set();

}  // namespace foreach
