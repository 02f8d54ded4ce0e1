// From a program to the kernel calls that run it on the CPU.
#pragma once

#include "cpu/code.h"

namespace foreach {

// Lowers the program on first use, which then keeps the code.
const Code& code_for(const Program& program);

}  // namespace foreach
