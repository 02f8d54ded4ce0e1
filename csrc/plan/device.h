// The host's share of a batch that runs on a device: the scalars that need no device, and the table
// through which one kernel finds every entry. Both are made afresh for each call.
#pragma once

#include <vector>

#include "plan/layout.h"

namespace foreach {

struct HostScalar {
  int value;
  bool is_floating;
  std::vector<Word> words;  // doubles or int64s: one if all entries agree, and else one for each
};

// The scalars that follow from the arguments outside `on_device`, and that the device's work or
// the program's results use.
std::vector<HostScalar> host_scalars(const Call& call, const Program& program,
                                     ArgumentSet on_device);

// See Note [Kernel tables].
struct KernelTable {
  static constexpr size_t kHeader = 4;

  std::vector<int64_t> sizes, blocks;    // of each entry
  std::vector<Tensors> reads, writes;    // the columns of addresses
  std::vector<std::vector<Word>> words;  // the other columns, as in HostScalar

  size_t width() const { return kHeader + reads.size() + writes.size() + words.size(); }

  // Fills a row for each entry, and one more. Returns the count of blocks, and the guide's stride.
  std::pair<int64_t, int64_t> fill(Word* rows) const;
};

}  // namespace foreach
