// Note [Streaming stores]
// An ordinary store first reads its cache line from memory. For a result too large to stay in the
// cache that is wasted traffic: a third of all, for a unary op. So a pass of one kernel may write
// such a result with x86's stores that go past the cache. No bit of it changes.
#pragma once

#include <sys/mman.h>

#include "cpu/code.h"

namespace foreach::streaming {

// What a thread must move in a pass: more than it can expect the last cache to hold for it.
inline constexpr int64_t kShareBytes = 16 << 20;

// The bytes that an element counts for. A fill's count half: it reads nothing else, so the reads
// that it would save cost little, and the cache pays for longer.
inline int weight(const Pass& pass) {
  return pass.accesses.size() == 1 ? pass.bytes / 2 : pass.bytes;
}

// A page that is yet to be touched does not qualify, as zeroing it leaves it in the cache.
inline bool is_resident([[maybe_unused]] const char* address) {
#if defined(__linux__) && defined(__x86_64__)
  unsigned char state = 0;
  void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) & -4096);
  return mincore(page, 1, &state) == 0 && state & 1;
#else
  return false;
#endif
}

// Whether these elements of the pass's result are whole cache lines, only written, and worth it.
inline bool suits(const Pass& pass, char* const* data, Span span) {
  constexpr int64_t kLeastElements = 1 << 15;  // which pay for the system call
  if (span.count < kLeastElements) return false;
  const auto [port, size, reads, writes, packed] = pass.accesses.back();
  const char* const first = data[port] + span.start * size;
  return !reads && size * kBlock % kCellBytes == 0 &&
         reinterpret_cast<uintptr_t>(first) % kCellBytes == 0 &&
         is_resident(first + span.count / 2 * size);
}

// Such stores are ordered with no others until then.
inline void finish() {
#ifdef __x86_64__
  __builtin_ia32_sfence();
#endif
}

}  // namespace foreach::streaming
