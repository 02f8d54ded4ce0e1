// Kernels that move elements between strided places, whatever their dtype.
#include <algorithm>
#include <utility>

#include "cpu/kernels/parts.h"
#include "ops/simd.h"

namespace foreach::kernels {
namespace {

using simd::load, simd::store;

template <class T>
class Mover {
 public:
  static void copy(Plane to, Plane from, int64_t columns, int64_t rows) {
    const auto flipped = [](Plane p) { return Plane{p.data, p.pitch, p.step}; };
    if (std::min(columns, rows) >= kLanes) {
      if (to.step == kSize && from.pitch == kSize && from.step != kSize) {
        return transpose(to, from, columns, rows);
      }
      if (from.step == kSize && to.pitch == kSize && to.step != kSize) {
        return transpose(flipped(to), flipped(from), rows, columns);
      }
    }
    if (columns >= std::min(kLanes, rows)) return by_rows(to, from, columns, rows);
    // Rows this short are all overhead, so go down the columns, a cache's worth at a time.
    constexpr int64_t kStrip = 64;
    for (int64_t top = 0; top < rows; top += kStrip) {
      by_rows(flipped(at(to, 0, top)), flipped(at(from, 0, top)), std::min(kStrip, rows - top),
              columns);
    }
  }

  static bool take(char* to, const char* from, int64_t size, const int64_t* indices,
                   int64_t count) {
    uint64_t highest = 0;
    for (int64_t i = 0; i < count; ++i) highest = std::max<uint64_t>(highest, indices[i] + size);
    if (count > 0 && highest >= 2 * static_cast<uint64_t>(size)) return false;
    for (int64_t i = 0; i < count; ++i) {
      store(to + i * kSize, load<T>(from + (indices[i] + (indices[i] < 0 ? size : 0)) * kSize));
    }
    return true;
  }

 private:
  // Every target shuffles 16 bytes in one step, and memory is the limit well before that is.
  using V = simd::Vec<T, 16>;
  static constexpr int64_t kSize = sizeof(T), kLanes = simd::kLanes<V>;

  static Plane at(Plane p, int64_t column, int64_t row) {
    return {p.data + column * p.step + row * p.pitch, p.step, p.pitch};
  }

  // The steps are types or numbers. With the usual ones known, the compiler vectorises the loop.
  static void each_row(Plane to, Plane from, int64_t columns, int64_t rows, auto to_step,
                       auto from_step) {
    for (int64_t row = 0; row < rows; ++row, to.data += to.pitch, from.data += from.pitch) {
#ifndef __clang__
#pragma GCC ivdep
#endif
      for (int64_t i = 0; i < columns; ++i) {
        store(to.data + i * to_step, load<T>(from.data + i * from_step));
      }
    }
  }

  template <int kElements>
  using Step = std::integral_constant<int64_t, kElements * kSize>;

  static void by_rows(Plane to, Plane from, int64_t columns, int64_t rows) {
    if (to.step != kSize) return each_row(to, from, columns, rows, to.step, from.step);
    switch (from.step) {
      case 0: return each_row(to, from, columns, rows, Step<1>{}, Step<0>{});
      case kSize: return each_row(to, from, columns, rows, Step<1>{}, Step<1>{});
      case -kSize: return each_row(to, from, columns, rows, Step<1>{}, Step<-1>{});
      case 2 * kSize: return each_row(to, from, columns, rows, Step<1>{}, Step<2>{});
      default: return each_row(to, from, columns, rows, Step<1>{}, from.step);
    }
  }

  // Interleaving the two halves of a square's vectors, once for each halving, transposes it.
  template <int... I>
  static void transpose_square(Plane to, Plane from, std::integer_sequence<int, I...>) {
    V v[] = {load<V>(from.data + I * from.step)...};
#pragma GCC unroll 4
    for (int span = 1; span < kLanes; span *= 2) {
      const V old[] = {v[I]...};
#pragma GCC unroll 8
      for (int k = 0; k < kLanes / 2; ++k) {
        const V a = old[k], b = old[k + kLanes / 2];
        v[2 * k] = simd::shuffle<(I / 2 + I % 2 * kLanes)...>(a, b);
        v[2 * k + 1] = simd::shuffle<(kLanes / 2 + I / 2 + I % 2 * kLanes)...>(a, b);
      }
    }
    (store(to.data + I * to.pitch, v[I]), ...);
  }

  // Calls `visit(start)` for pieces of this width. The last one overlaps the one before it.
  static void cover(int64_t length, int64_t width, auto visit) {
    for (int64_t start = 0; start < length; start += width) visit(std::min(start, length - width));
  }

  static void transpose_squares(Plane to, Plane from, int64_t columns, int64_t rows) {
    cover(columns, kLanes, [&](int64_t column) {
      cover(rows, kLanes, [&](int64_t row) {
        transpose_square(at(to, column, row), at(from, column, row),
                         std::make_integer_sequence<int, kLanes>{});
      });
    });
  }

  // Long strides are often multiples of 4 KiB, whose lines evict each other. Going through a
  // buffer reads and writes each line in one go.
  static void transpose(Plane to, Plane from, int64_t columns, int64_t rows) {
    static constexpr int64_t kSide = 64;
    alignas(64) char memory[kSide * kSide * kSize];
    const Plane buffer{memory, kSize, kSide * kSize};
    const auto piece = [](int64_t left) {
      return left < kSide + kLanes && left > kSide ? left - kLanes : std::min(left, kSide);
    };
    for (int64_t top = 0, height; top < rows; top += height) {
      height = piece(rows - top);
      for (int64_t left = 0, width; left < columns; left += width) {
        width = piece(columns - left);
        if (std::abs(to.pitch) <= buffer.pitch) {
          transpose_squares(at(to, left, top), at(from, left, top), width, height);
        } else {
          transpose_squares(buffer, at(from, left, top), width, height);
          by_rows(at(to, left, top), buffer, width, height);
        }
      }
    }
  }
};

}  // namespace

void add_movers(KernelLibrary& library) {
  const auto add = [&]<class T>(T) {
    library.movers[sizeof(T)] = {Mover<T>::copy, Mover<T>::take};
  };
  add(uint8_t{}), add(uint16_t{}), add(uint32_t{}), add(uint64_t{});
}

}  // namespace foreach::kernels
