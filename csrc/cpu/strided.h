// Moves elements between a strided tensor and a dense buffer, whatever their dtype.
#pragma once

#include "core/plan.h"

namespace foreach {

struct StridedPort {
  const Layout& layout;
  int port;
  char* base;
  int size;  // of an element

  // The byte offset of the element at this position of the walk.
  int64_t offset(int64_t position) const;

  void gather(Span span, char* buffer) const;
  void scatter(Span span, const char* buffer) const;

  // Gathers `span` from each of `count` groups, `extent` elements apart, into rows `pitch` bytes
  // apart. It reads across the groups, which suits a reduction over outer dimensions.
  void gather_groups(Span span, int64_t first, int count, int64_t extent, char* buffer,
                     int64_t pitch) const;
};

inline constexpr int kMaxGroups = 16;

}  // namespace foreach
