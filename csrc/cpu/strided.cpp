// Strided loads and stores, a rectangle at a time.
#include "cpu/strided.h"

#include "cpu/library.h"

namespace foreach {

int64_t StridedPort::offset(int64_t position) const {
  int64_t bytes = 0;
  for (int d = 0; position > 0; position /= layout.sizes[d++]) {
    bytes += position % layout.sizes[d] * layout.strides_of(port)[d];
  }
  return bytes;
}

void StridedPort::gather(Span span, char* buffer) const {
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
