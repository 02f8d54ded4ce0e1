// Reducers. Each reduces a tile to a Partial, merges two Partials, and finishes the last one.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "ops/arithmetic.h"
#include "ops/formats.h"

namespace foreach::ops {

// One tile of a reducer's operands, which are stored as S: that is T, or a narrower float.
template <class T, class S>
struct Tile {
  using V = simd::Vec<T>;

  const S* x;
  const S* y;
  Span span;

  static V widened(const S* from) {
    if constexpr (std::is_same_v<S, T>) {
      return simd::load_in_halves<V>(from);
    } else if constexpr (std::is_same_v<S, float>) {
      return simd::as_double(simd::load<simd::HalfF32>(from));
    } else if constexpr (simd::kSingle<V>) {
      return std::bit_cast<V>(simd::load_uint16(from) << 16);
    } else {
      const auto bits = simd::load_uint16<simd::kBytes / 2>(from) << 16;
      return simd::as_double(std::bit_cast<simd::HalfF32>(bits));
    }
  }
  V at(int64_t i) const { return widened(x + i); }

  // Note [Four streams]
  // A core reads memory up to a third faster from four places than from one. So the four totals
  // that hide a fold's latency each take a quarter of a long tile. In a short one they interleave.
  //
  // Folds the tile lane by lane, where `step(total, i)` takes in the vector at element i. `take`
  // gets the result of each run, in which a lane takes at most `steps` steps and two joins.
  void fold(int64_t steps, T start, auto step, auto join, auto take) const {
    constexpr int64_t kLanes = simd::kLanes<V>, kLong = 8192;
    const int64_t rounds = span.count / (4 * kLanes), whole = rounds * 4 * kLanes;
    const bool is_long = span.count >= kLong;
    const int64_t gap = is_long ? whole / 4 : kLanes, stride = is_long ? kLanes : 4 * kLanes;
    for (int64_t i = 0, end = rounds * stride; i < end;) {
      V a = splat<V>(start), b = a, c = a, d = a;
      for (const int64_t last = std::min(i + steps * stride, end); i < last; i += stride) {
        a = step(a, i), b = step(b, i + gap);
        c = step(c, i + 2 * gap), d = step(d, i + 3 * gap);
      }
      take(join(join(a, b), join(c, d)));
    }
    if (whole == span.count) return;
    V rest = splat<V>(start), lane{};
    for (int k = 0; k < kLanes; ++k) lane[k] = k;
    for (int64_t i = whole; i < span.count; i += kLanes)  // see Note [Whole blocks]
      rest = lane < splat<V>(span.count - i) ? step(rest, i) : rest;
    take(rest);
  }

  // Reduces `term` of every element with `join`, which serves vectors and scalars alike.
  T reduce(T start, auto term, auto join) const {
    V lanes = splat<V>(start);
    fold(
        span.count, start, [&](V total, int64_t i) { return join(total, term(at(i))); }, join,
        [&](V run) { lanes = join(lanes, run); });
    return simd::fold_lanes(lanes, join);
  }

  // Note [Accurate sums]
  // A float32 lane takes at most 10 roundings before it joins a float64 total, which keeps the
  // error under 1e-6 of the sum of magnitudes at any size, and at float32 speed.
  auto sum(auto step) const {
    simd::Vec<std::conditional_t<std::is_integral_v<T>, int64_t, double>> lanes{};
    fold(8, 0, step, std::plus{}, [&](V run) {
      if constexpr (simd::kSingle<V>) {
        lanes += simd::half_as_double(run, 0) + simd::half_as_double(run, 1);
      } else {
        lanes += run;
      }
    });
    return simd::fold_lanes(lanes, std::plus{});
  }

  auto sum_of(auto term) const {
    return sum([&](V total, int64_t i) { return total + term(at(i)); });
  }

  auto sum_of_squares() const {
    return sum([&](V total, int64_t i) { return mul_add(at(i), at(i), total); });
  }
};

// The field of a Partial that holds a value of type T.
template <class T>
auto& held(auto& partial) {
  if constexpr (std::is_integral_v<T>) {
    return partial.integer;
  } else {
    return partial.value;
  }
}

template <class T>
Partial holding(auto value) {
  Partial partial;
  held<T>(partial) = value;
  return partial;
}

// A reducer whose Partial is one value: `join` over `term` of each element, from `start<T>`.
template <class Derived, auto& term, auto& join>
struct Fold {
  template <class T, class S>
  static Partial tile(const Tile<T, S>& tile, double) {
    return holding<T>(tile.reduce(Derived::template start<T>, term, join));
  }
  template <class T>
  static void merge(Partial& total, const Partial& next, double) {
    held<T>(total) = join(held<T>(total), held<T>(next));
  }
  template <class T>
  static auto finish(const Partial& total, double) {
    return total.count ? held<T>(total) : Derived::template start<T>;
  }
};

inline constexpr std::plus<> kPlus;
inline constexpr std::bit_and<> kAnd;
inline constexpr std::bit_or<> kOr;
inline constexpr auto truth = []<class V>(V x) { return indicator<V>(x != 0); };
inline constexpr auto either = [](auto a, auto b) { return simd::greater(a, b); };
inline constexpr auto both = [](auto a, auto b) { return simd::lesser(a, b); };

template <class T>
inline constexpr T kHighest =
    std::is_integral_v<T> ? std::numeric_limits<T>::max() : std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kLowest = std::is_integral_v<T> ? std::numeric_limits<T>::min() : -kHighest<T>;

#define FOLD(Name, term, join, identity_value) \
  struct Name : Fold<Name, term, join> {       \
    template <class T>                         \
    static constexpr T start = identity_value; \
  }
FOLD(Added, identity, kPlus, 0);
FOLD(Product, identity, mul, 1);
FOLD(Minimum, identity, minimum, kHighest<T>);
FOLD(Maximum, identity, maximum, kLowest<T>);
FOLD(All, truth, both, 1);
FOLD(Any, truth, either, 0);
FOLD(AllBits, identity, kAnd, -1);
FOLD(AnyBits, identity, kOr, 0);

// Minding NaN takes three instructions for each load, which leaves too few loads in flight. So
// `plain` ignores it, and a sum on the side shows whether there can have been one.
template <class Exact, auto& plain>
struct Extreme : Exact {
  template <class T, class S, class V = simd::Vec<T>>
  static Partial tile(const Tile<T, S>& tile, double) {
    V a{}, b{}, c{}, d{};  // they take turns, so that no addition waits for the last
    const auto noting = [&](V x) {
      a = std::exchange(b, std::exchange(c, std::exchange(d, a + x)));
      return x;
    };
    const T best = tile.reduce(Exact::template start<T>, noting, plain);
    const V sum = (a + b) + (c + d);
    return simd::any(sum != sum) ? Exact::tile(tile, 0) : holding<T>(best);
  }
};
using Least = Extreme<Minimum, both>;
using Greatest = Extreme<Maximum, either>;

struct Sum : Added {
  template <class T, class S>
  static Partial tile(const Tile<T, S>& tile, double) {
    auto total = tile.sum_of(identity);
    if constexpr (std::is_same_v<T, float>) {
      // The float32 lanes may overflow where the total does not.
      if (!std::isfinite(total)) total = tile.sum_of([](auto x) { return x * 0x1p-8f; }) * 0x1p8;
    }
    return holding<T>(total);
  }
};

struct Mean : Sum {
  template <class T>
  static double finish(const Partial& total, double) {
    return total.value / total.count;
  }
};

struct Dot : Added {
  template <class T, class S, class V = simd::Vec<T>>
  static Partial tile(const Tile<T, S>& tile, double) {
    return holding<T>(tile.sum(
        [&](V total, int64_t i) { return mul_add(tile.at(i), tile.widened(tile.y + i), total); }));
  }
};

struct PowerSum : Added {
  template <class T, class S, class V = simd::Vec<T>>
  static Partial tile(const Tile<T, S>& tile, double power) {
    if (power == 1) return {tile.sum_of(abs)};
    if (power == 2) return {tile.sum_of_squares()};
    return {tile.sum_of([&](V x) { return pow(abs(x), splat<V>(power)); })};
  }
};

// `value` is the sum of squared deviations from the mean, which is in `extra`.
struct Variance {
  template <class T, class S>
  static Partial tile(const Tile<T, S>& tile, double) {
    // Deviations from the first element are exact where the values lie close together.
    const T first = tile.at(0)[0];
    const T shift = tile.sum_of([&](auto x) { return x - first; }) / tile.span.count;
    return {tile.sum_of([&](auto x) { return square(x - first - shift); }), first + shift};
  }
  template <class T>
  static void merge(Partial& total, const Partial& next, double) {
    const double gap = next.extra - total.extra;
    const double share = static_cast<double>(next.count) / (total.count + next.count);
    total.value += next.value + gap * gap * total.count * share;
    total.extra += gap * share;
  }
  template <class T>
  static double finish(const Partial& total, double correction) {
    return total.count ? total.value / std::max(total.count - correction, 0.0) : NAN;
  }
};

// `integer` is the index. `value` holds the bits of the extreme, so that int64 stays exact.
template <class Best>
struct IndexOf {
  template <class T>
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

  template <class T, class S, class V = simd::Vec<T>>
  static Partial tile(const Tile<T, S>& tile, double) {
    const Partial extreme = Best::tile(tile, 0);
    const T best = held<T>(extreme);
    int64_t i = 0;
    const auto is_best = [&](auto x) { return (x == best) | (x != x); };
    while (!simd::any(is_best(tile.at(i)))) i += simd::kLanes<V>;
    while (!is_best(formats::convert<T>(tile.x[i]))) ++i;
    return {std::bit_cast<double>(Wide<T>{best}), 0, tile.span.start + i};
  }
  template <class T>
  static void merge(Partial& total, const Partial& next, double) {
    const auto before = std::bit_cast<Wide<T>>(total.value);
    Partial best = holding<T>(before);
    Best::template merge<T>(best, holding<T>(std::bit_cast<Wide<T>>(next.value)), 0);
    if (before == before && held<T>(best) != before) {
      total.value = next.value;
      total.integer = next.integer;
    }
  }
  template <class T>
  static int64_t finish(const Partial& total, double) {
    return total.integer;
  }
};

// The sum of powers is value * extra ** p. `extra` is 1 unless the plain sum would leave the
// range of the compute type; then it is the tile's dominant magnitude.
struct Norm {
  template <class T, class S, class V = simd::Vec<T>>
  static Partial tile(const Tile<T, S>& tile, double p) {
    if (p == 0) return {tile.sum_of(truth), 1};
    if (p == 1 || p == 2) {
      constexpr double kMargin = 0x1p40;  // for terms lost to underflow, and for later sums
      const double plain = p == 1 ? tile.sum_of(abs) : tile.sum_of_squares();
      if (plain >= Limits<V>::min() * kMargin && plain <= Limits<simd::F64>::max() / kMargin) {
        return {plain, 1};
      }
    }
    const T scale = p > 0 ? tile.reduce(0, abs, maximum) : tile.reduce(kHighest<T>, abs, minimum);
    if (std::isinf(p)) return {scale, 1};
    if (scale == 0 || !std::isfinite(scale)) return {std::pow(scale, p), 1};
    if (p == 2) return {tile.sum_of([&](V x) { return square(x / scale); }), scale};
    return {tile.sum_of([&](V x) { return pow(abs(x) / scale, splat<V>(p)); }), scale};
  }
  template <class T>
  static void merge(Partial& total, const Partial& next, double p) {
    if (std::isinf(p)) {
      total.value = p > 0 ? maximum(total.value, next.value) : minimum(total.value, next.value);
    } else if (total.extra == next.extra || next.value == 0 ||
               !std::isfinite(total.value + next.value)) {
      total.value += next.value;
    } else if (total.value != 0 && (total.extra > next.extra) == (p > 0)) {
      total.value += next.value * std::pow(next.extra / total.extra, p);
    } else {
      const double rescaled = total.value ? total.value * std::pow(total.extra / next.extra, p) : 0;
      total.value = next.value + rescaled;
      total.extra = next.extra;
    }
  }
  template <class T>
  static double finish(const Partial& total, double p) {
    if (total.count == 0) return p < 0 ? INFINITY : 0;
    if (p == 0 || p == 1 || std::isinf(p)) return total.value * total.extra;
    return (p == 2 ? std::sqrt(total.value) : std::pow(total.value, 1 / p)) * total.extra;
  }
};

// The reducers by their names in the op table.
namespace reducers {
using sum = Sum;
using mean = Mean;
using prod = Product;
using var = Variance;
using min = Least;
using max = Greatest;
using argmin = IndexOf<Least>;
using argmax = IndexOf<Greatest>;
using all = All;
using any = Any;
using bitwise_all = AllBits;
using bitwise_any = AnyBits;
using norm = Norm;
using powsum = PowerSum;
using dot = Dot;
}  // namespace reducers

}  // namespace foreach::ops
