// Joins the reductions of all entries into one tensor, for stack=True and the totals.
#pragma once

#include "plan/planner.h"

namespace foreach {

at::TensorBase gather_results(const Graph& graph, const PlannedCall& planned);

}  // namespace foreach
