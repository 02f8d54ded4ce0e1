// Serves aten's `_foreach_*` ops on the CPU from our kernels.
#pragma once

namespace foreach {

// Registers the kernels, or removes them again.
void set_accelerated(bool on);

}  // namespace foreach
