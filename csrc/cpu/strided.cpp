// Strided loads and stores, a run of the innermost dimension at a time.
#include "cpu/strided.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>

namespace foreach {
namespace {

// Calls `visit(address, done, length)` for each run of the innermost dimension within `span`.
void each_run(const StridedPort& port, Span span, auto visit) {
  const std::vector<int64_t>& sizes = port.layout.sizes;
  const int64_t* strides = port.layout.strides_of(port.port);
  c10::SmallVector<int64_t, 8> index(sizes.size());
  char* line = port.base;
  for (int64_t d = 0, rest = span.start; rest > 0; rest /= sizes[d++]) {
    index[d] = rest % sizes[d];
    if (d > 0) line += index[d] * strides[d];
  }
  for (int64_t done = 0, column = index[0];; column = 0) {
    const int64_t length = std::min(sizes[0] - column, span.count - done);
    visit(line + column * strides[0], done, length);
    if ((done += length) == span.count) return;
    for (size_t d = 1; line += strides[d], ++index[d] == sizes[d]; ++d) {
      line -= sizes[d] * strides[d];
      index[d] = 0;
    }
  }
}

// Calls `body` with a value of the unsigned type of this size.
void with_size(int size, auto body) {
  switch (size) {
    case 1: return body(uint8_t{});
    case 2: return body(uint16_t{});
    case 4: return body(uint32_t{});
    default: return body(uint64_t{});
  }
}

template <class T>
T read(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

}  // namespace

int64_t StridedPort::offset(int64_t position) const {
  int64_t bytes = 0;
  for (int d = 0; position > 0; position /= layout.sizes[d++]) {
    bytes += position % layout.sizes[d] * layout.strides_of(port)[d];
  }
  return bytes;
}

void StridedPort::gather(Span span, char* buffer) const {
  const int64_t stride = layout.strides_of(port)[0];
  with_size(size, [&]<class T>(T) {
    each_run(*this, span, [=](const char* from, int64_t done, int64_t length) {
      T* __restrict to = reinterpret_cast<T*>(buffer) + done;
      if (stride == 0) {
        std::fill_n(to, length, read<T>(from));
      } else if (stride == sizeof(T) && length >= 8) {
        std::memcpy(to, from, length * sizeof(T));
      } else {
        for (int64_t i = 0; i < length; ++i) to[i] = read<T>(from + i * stride);
      }
    });
  });
}

void StridedPort::scatter(Span span, const char* buffer) const {
  const int64_t stride = layout.strides_of(port)[0];
  with_size(size, [&]<class T>(T) {
    each_run(*this, span, [=](char* to, int64_t done, int64_t length) {
      const T* __restrict from = reinterpret_cast<const T*>(buffer) + done;
      if (stride == sizeof(T) && length >= 8) {
        std::memcpy(to, from, length * sizeof(T));
      } else {
        for (int64_t i = 0; i < length; ++i) std::memcpy(to + i * stride, from + i, sizeof(T));
      }
    });
  });
}

void StridedPort::gather_groups(Span span, int64_t first, int count, int64_t extent, char* buffer,
                                int64_t pitch) const {
  int64_t offsets[kMaxGroups];
  for (int g = 0; g < count; ++g) offsets[g] = offset((first + g) * extent);
  const int64_t stride = layout.strides_of(port)[0];
  with_size(size, [&]<class T>(T) {
    each_run(*this, span, [&](const char* from, int64_t done, int64_t length) {
      for (int64_t i = 0; i < length; ++i, from += stride) {
        __builtin_prefetch(from + 8 * stride + offsets[count - 1]);
        char* __restrict to = buffer + (done + i) * sizeof(T);
        for (int g = 0; g < count; ++g) std::memcpy(to + g * pitch, from + offsets[g], sizeof(T));
      }
    });
  });
}

}  // namespace foreach
