// Functors of the Predicate and Bitwise families. A truth value is 0 or 1 in the compute type.
#pragma once

#include "ops/arithmetic.h"

namespace foreach::ops {

inline constexpr auto eq = []<class V>(V a, V b) { return indicator<V>(a == b); };
inline constexpr auto ne = []<class V>(V a, V b) { return indicator<V>(a != b); };
inline constexpr auto lt = []<class V>(V a, V b) { return indicator<V>(a < b); };
inline constexpr auto le = []<class V>(V a, V b) { return indicator<V>(a <= b); };
inline constexpr auto gt = []<class V>(V a, V b) { return indicator<V>(a > b); };
inline constexpr auto ge = []<class V>(V a, V b) { return indicator<V>(a >= b); };

inline constexpr auto isnan = []<class V>(V x) { return indicator<V>(x != x); };
inline constexpr auto isinf = []<class V>(V x) {
  return indicator<V>(simd::abs(x) > Limits<V>::max());
};
inline constexpr auto isfinite = []<class V>(V x) { return indicator<V>(simd::is_finite(x)); };

inline constexpr auto nan_to_num = []<class V>(V x, V nan, V posinf, V neginf) {
  return x != x ? nan : x > Limits<V>::max() ? posinf : x < Limits<V>::lowest() ? neginf : x;
};

// The condition is 0 or 1. Tested by its bits, it merges with the comparison that made it.
inline constexpr auto where = [](auto condition, auto a, auto b) {
  return simd::bits(condition) != 0 ? a : b;
};

inline constexpr auto logical_and = []<class V>(V a, V b) {
  return indicator<V>((a != 0) & (b != 0));
};
inline constexpr auto logical_or = []<class V>(V a, V b) {
  return indicator<V>((a != 0) | (b != 0));
};
inline constexpr auto logical_xor = []<class V>(V a, V b) {
  return indicator<V>((a != 0) ^ (b != 0));
};
inline constexpr auto logical_not = []<class V>(V x) { return indicator<V>(x == 0); };

inline constexpr auto bitwise_and = [](auto a, auto b) { return a & b; };
inline constexpr auto bitwise_or = [](auto a, auto b) { return a | b; };
inline constexpr auto bitwise_xor = [](auto a, auto b) { return a ^ b; };
inline constexpr auto bitwise_not = [](auto x) { return ~x; };

inline constexpr auto bitwise_left_shift = []<class V>(V x, V by) {
  constexpr int kLast = Limits<V>::digits;
  return (by & ~kLast) == 0 ? x << (by & kLast) : V{};
};
inline constexpr auto bitwise_right_shift = []<class V>(V x, V by) {
  constexpr int kLast = Limits<V>::digits;
  return x >> ((by & ~kLast) == 0 ? by : splat<V>(kLast));
};

}  // namespace foreach::ops
