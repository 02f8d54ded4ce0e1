// From a program to the kernel calls that run it on the CPU.
#pragma once

#include "cpu/code.h"

namespace foreach {

// Lowers the program on first use, and keeps its code for good.
const Code& code_for(const Program& program);

}  // namespace foreach
