// Moves elements between a strided tensor and a dense buffer, whatever their dtype.
#pragma once

#include <algorithm>

#include "cpu/plan.h"

namespace foreach {

// A part of the walk that is a rectangle in its first two dimensions.
struct Block {
  const int64_t* index;  // of its first element, by dimension
  int64_t done;          // how many elements of the span come before it
  int64_t columns;
  int64_t rows;
};

void each_block(const Layout& layout, Span span, auto visit) {
  const auto& sizes = layout.sizes;
  c10::SmallVector<int64_t, 8> index(sizes.size());
  for (int64_t d = 0, rest = span.start; rest > 0; rest /= sizes[d++]) index[d] = rest % sizes[d];
  for (int64_t done = 0; done < span.count; index[0] = 0) {
    const int64_t left = span.count - done, columns = std::min(sizes[0] - index[0], left);
    int64_t rows = columns == sizes[0] ? sizes[1] - index[1] : 1;
    if (rows * columns > left) rows = left / columns;
    visit(Block{index.data(), done, columns, rows});
    done += rows * columns;
    index[1] += rows;
    for (size_t d = 1; d + 1 < sizes.size() && index[d] == sizes[d]; ++index[++d]) index[d] = 0;
  }
}

struct StridedPort {
  const Layout& layout;
  int port;
  char* base;
  int size;  // of an element

  // The byte offset of the element at this position of the walk.
  int64_t offset(int64_t position) const;

  Plane plane(const Block& block) const {
    const int64_t* strides = layout.strides_of(port);
    char* first = base;
    for (size_t d = 0; d < layout.sizes.size(); ++d) first += block.index[d] * strides[d];
    return {first, strides[0], strides[1]};
  }

  void gather(Span span, char* buffer) const;
  void scatter(Span span, char* buffer) const;

  // Gathers `span` from each of `count` groups, `extent` elements apart, into rows `pitch` bytes
  // apart. It reads across the groups, which suits a reduction over outer dimensions.
  void gather_groups(Span span, int64_t first, int count, int64_t extent, char* buffer,
                     int64_t pitch) const;
};

inline constexpr int kMaxGroups = 16;

}  // namespace foreach
