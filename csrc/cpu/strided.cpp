// Strided loads and stores, a rectangle at a time.
#include "cpu/strided.h"

#include <utility>

#include "cpu/library.h"

namespace foreach {

int64_t StridedPort::offset(int64_t position) const {
  int64_t bytes = 0;
  for (int d = 0; position > 0; position /= layout.sizes[d++]) {
    bytes += position % layout.sizes[d] * layout.strides_of(port)[d];
  }
  return bytes;
}

namespace {

constexpr int64_t kSmallPlane = 64;

// Where the first two dimensions are tiny, as a filter's are, a call for each plane would be nearly
// all of the work. So this goes along the third, with a table of the plane's offsets.
template <class T>
void gather_planes(const StridedPort& port, Span span, T* buffer) {
  const int64_t plane = port.layout.sizes[0] * port.layout.sizes[1], run = port.layout.sizes[2];
  const int64_t* const strides = port.layout.strides_of(port.port);
  int64_t offsets[kSmallPlane], *next = offsets;
  for (int64_t row = 0; row < port.layout.sizes[1]; ++row) {
    for (int64_t column = 0; column < port.layout.sizes[0]; ++column)
      *next++ = row * strides[1] + column * strides[0];
  }
  const T* const end = buffer + span.count;
  for (int64_t at = span.start / plane, first = span.start % plane; buffer < end;) {
    const char* from = port.base + port.offset(at * plane);
    for (int64_t left = run - at % run; left > 0 && buffer < end;
         --left, ++at, from += strides[2]) {
      const int64_t last = std::min(plane, first + (end - buffer));
      for (int64_t k = std::exchange(first, 0); k < last; ++k)
        std::memcpy(buffer++, from + offsets[k], sizeof(T));
    }
  }
}

}  // namespace

void StridedPort::gather(Span span, char* buffer) const {
  if (layout.sizes.size() > 2 && layout.sizes[0] * layout.sizes[1] <= kSmallPlane) {
    if (size == 2) return gather_planes(*this, span, reinterpret_cast<uint16_t*>(buffer));
    if (size == 4) return gather_planes(*this, span, reinterpret_cast<uint32_t*>(buffer));
  }
  const auto copy = kernels().movers[size].copy;
  each_block(layout, span, [&](const Block& block) {
    const Plane packed{buffer + block.done * size, size, block.columns * size};
    copy(packed, plane(block), block.columns, block.rows);
  });
}

void StridedPort::scatter(Span span, char* buffer) const {
  const auto copy = kernels().movers[size].copy;
  each_block(layout, span, [&](const Block& block) {
    const Plane packed{buffer + block.done * size, size, block.columns * size};
    copy(plane(block), packed, block.columns, block.rows);
  });
}

void StridedPort::gather_groups(Span span, int64_t first, int count, int64_t extent, char* buffer,
                                int64_t pitch) const {
  int64_t offsets[kMaxGroups];
  for (int g = 0; g < count; ++g) offsets[g] = offset((first + g) * extent);
  const auto copy = kernels().movers[size].copy;
  // Each run of evenly spaced groups is the rows of a rectangle.
  for (int g = 0, end; g < count; g = end) {
    const int64_t gap = g + 1 < count ? offsets[g + 1] - offsets[g] : 0;
    for (end = g + 1; end < count && offsets[end] - offsets[end - 1] == gap;) ++end;
    each_block(layout, span, [&](const Block& block) {
      const Plane from = plane(block);
      for (int64_t row = 0; row < block.rows; ++row) {
        copy({buffer + g * pitch + (block.done + row * block.columns) * size, size, pitch},
             {from.data + row * from.pitch + offsets[g], from.step, gap}, block.columns, end - g);
      }
    });
  }
}

}  // namespace foreach
