// A plan: one row for each list entry, with everything that the executor needs and no tensors.
#pragma once

#include <vector>

#include "core/program.h"

namespace foreach {

// How the ports of a row are walked when they are not all one dense run. Innermost dimension first.
struct Layout {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;  // in bytes, [port][dimension]
  std::vector<bool> dense;       // [port]: its elements follow each other in the walk's order

  const int64_t* strides_of(int port) const { return strides.data() + port * sizes.size(); }
};

struct Row {
  const Program* program;
  int64_t numel;
  int64_t groups;  // of consecutive elements, each with its own result; 1 unless dims are reduced
  size_t entry;
  size_t data;   // into Plan::data: the ports, then the scalar outputs
  size_t cells;  // into Plan::cells; neighbours with equal scalars share theirs
  int layout;    // into Plan::layouts, or -1 when dense
  bool repeats;  // its scalar inputs are those of the row before
};

struct Plan {
  std::vector<Row> rows;
  std::vector<char*> data;
  std::vector<Word> cells;
  std::vector<Layout> layouts;
};

}  // namespace foreach
