// The kernel library for this machine; see Note [One library for each instruction set].
#pragma once

#include <string>

#include "core/kernel.h"

namespace foreach {

const KernelLibrary& kernels();

// "avx512", "avx2" or "baseline".
std::string_view instruction_set();

// Where the build puts the "kernels" or the "loops".
std::string library_path(std::string_view kind, std::string_view instruction_set);

}  // namespace foreach
