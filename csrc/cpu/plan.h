// A plan: one row for each list entry, with everything that the executor needs and no tensors.
#pragma once

#include <c10/util/SmallVector.h>

#include <vector>

#include "cpu/code.h"

namespace foreach {

// How the ports of a row are walked when they are not all one dense run. The innermost dimension
// comes first, and there are at least two.
struct Layout {
  c10::SmallVector<int64_t, 4> sizes;
  c10::SmallVector<int64_t, 12> strides;  // in bytes, [port][dimension]
  uint64_t dense = 0;                     // bit p: port p's elements follow each other in the walk
  bool transposes = false;                // a port's memory runs along the second dimension

  const int64_t* strides_of(int port) const { return strides.data() + port * sizes.size(); }
  bool is_dense(int port) const { return dense >> port & 1; }
};

struct Row {
  const Code* code;
  int64_t numel = 1;
  int64_t groups = 1;  // of consecutive elements, each with its own result, if dims are reduced
  size_t entry = 0;
  size_t data;           // into Plan::data: the ports, then the scalar outputs
  size_t cells = 0;      // into Plan::cells; neighbours with equal scalars share theirs
  int layout = -1;       // into Plan::layouts, or -1 when dense
  bool repeats = false;  // its scalar inputs are those of the row before
};

struct Plan {
  std::vector<Row> rows;
  std::vector<char*> data;
  std::vector<Word> cells;
  std::vector<Layout> layouts;
};

}  // namespace foreach
