// The engine's front door.
#pragma once

#include "plan/call.h"

namespace foreach {

// Runs a call that has passed check_arguments. Autograd is the caller's business.
Results run(const Call& call);

// Runs it under autograd or a torch.func transform.
Results differentiate(const Call& call);

}  // namespace foreach
