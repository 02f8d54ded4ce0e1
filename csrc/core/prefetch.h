// Asks for memory before it is needed.
#pragma once

#include <cstdint>

namespace foreach {

// The values are the locality argument of __builtin_prefetch.
enum Cache { kL2 = 2, kL1 = 3 };

// The addresses need not be valid.
template <Cache level = kL1>
inline void prefetch(const void* first, int64_t bytes = 1) {
  for (int64_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(static_cast<const char*>(first) + at, 0, level);
  }
  asm volatile(
      "");  // or GCC finds that a function which only prefetches does nothing, and drops it
}

}  // namespace foreach
