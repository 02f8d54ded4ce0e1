// Functors of the Activation family, built on one inlined exponential.
#pragma once

#include <numbers>

#include "ops/transcendental.h"

namespace foreach::ops {

// Evaluates the polynomial with these coefficients, highest power first.
template <class V>
V polynomial(V x, double leading, auto... rest) {
  V sum = splat<V>(leading);
  ((sum = mul_add(sum, x, splat<V>(rest))), ...);
  return sum;
}

// e ** x for x <= 0, within 1 ULP. The narrow range makes it much cheaper than a general exp.
template <class V>
V decay(V x) {
  if constexpr (simd::kSingle<V>) {
    constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    constexpr float kShift = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    x = simd::greater(x, splat<V>(-105));
    const V shifted = mul_add(x, splat<V>(std::numbers::log2e), splat<V>(kShift));
    const V n = shifted - kShift;
    const V r = mul_add(n, splat<V>(-kLn2Low), mul_add(n, splat<V>(-kLn2High), x));
    const V taylor = polynomial(r, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2);
    // 2 ** n comes in two factors, so that subnormal results are rounded just once.
    const V power = std::bit_cast<V>((simd::bits(shifted) + 127 + 64) << 23);
    return (mul_add(r * r, taylor, r) + 1) * power * 0x1p-64f;
  } else {
    return sleef_exp(x);
  }
}

// e ** (-factor * x * x), without the rounding error of the square. `factor` is a power of two.
template <class V>
V bell(V x, float factor) {
  x = simd::lesser(simd::abs(x), splat<V>(64));
  const V square = x * x;
  const V height = decay(-factor * square);
  return mul_add(simd::fma(x, x, -square) * -factor, height, height);
}

// The standard normal distribution function.
template <class V>
V normal_cdf(V x) {
  if constexpr (simd::kSingle<V>) {
    // A minimax fit of the tail over the bell curve, good to 4e-9 for |x| up to 14.5.
    const V t = 1 / mul_add(simd::abs(x), splat<V>(0.3), splat<V>(1));
    const V ratio = polynomial(t, -2.062381454e-2, 1.124374818e-1, -2.282179664e-1, 1.917903050e-1,
                               -7.942823010e-2, 9.615933317e-2, 7.838880433e-2, 1.102356007e-1,
                               1.195717935e-1, 1.196866908e-1);
    const V tail = t * ratio * bell(x, 0.5f);
    return x < 0 ? tail : 1 - tail;
  } else {
    return 0.5 * SLEEF(erfc, u15)(x * -(1 / std::numbers::sqrt2));
  }
}

// factor * sigmoid(z).
template <class V>
V gated(V factor, V z) {
  const V e = decay(-simd::abs(z));
  return (z < 0 ? factor * e : factor) / (1 + e);
}

// The derivative of x * sigmoid(z), given x times the derivative of z.
template <class V>
V gated_dx(V z, V x_dz) {
  const V e = decay(-simd::abs(z));
  const V high = 1 / (1 + e), low = e * high;
  return mul_add(x_dz, high * low, z < 0 ? low : 1 - low);
}

// 2 * sqrt(2 / pi) * (x + cubic * x ** 3): tanh's argument in gelu, doubled for a sigmoid.
template <class V>
V gelu_cubic(V x, double cubic) {
  constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * polynomial(x * x, kScale * cubic, kScale);
}

inline constexpr double kGeluCubic = 0.044715, kGeluSlope = 1.702;

inline constexpr auto relu = []<class V>(V x) { return simd::greater(x, V{}); };
inline constexpr auto sigmoid = []<class V>(V x) { return gated(splat<V>(1), x); };
inline constexpr auto silu = [](auto x) { return gated(x, x); };
inline constexpr auto silu_dx = [](auto x) { return gated_dx(x, x); };

inline constexpr auto gelu = [](auto x) { return x * normal_cdf(x); };
inline constexpr auto gelu_tanh = [](auto x) { return gated(x, gelu_cubic(x, kGeluCubic)); };
inline constexpr auto gelu_sigmoid = []<class V>(V x) {
  return gated(x, x * splat<V>(kGeluSlope));
};

inline constexpr auto gelu_dx = []<class V>(V x) {
  constexpr double kDensity = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  return mul_add(x * splat<V>(kDensity), bell(x, 0.5f), normal_cdf(x));
};
inline constexpr auto gelu_dx_tanh = []<class V>(V x) {
  // The slope is flat long before the cubic overflows.
  x = simd::is_finite(x) ? clamp(x, splat<V>(-64), splat<V>(64)) : x;
  return gated_dx(gelu_cubic(x, kGeluCubic), gelu_cubic(x, 3 * kGeluCubic));
};
inline constexpr auto gelu_dx_sigmoid = []<class V>(V x) {
  x = simd::is_finite(x) ? clamp(x, splat<V>(-1024), splat<V>(1024)) : x;
  return silu_dx(x * splat<V>(kGeluSlope));
};

inline constexpr auto erf_dx = []<class V>(V x) {
  return splat<V>(2 * std::numbers::inv_sqrtpi) * bell(x, 1);
};

// tanh(log(1 + u)) is n / (n + 2), with n = u * (u + 2). For x > 0, divide both by u ** 2.
inline constexpr auto mish = []<class V>(V x) {
  const V e = decay(-simd::abs(x));
  const V n = x < 0 ? mul_add(e, e, e + e) : e + e + 1;
  return x * (n / (n + (x < 0 ? splat<V>(2) : 2 * e * e)));
};

inline constexpr auto softplus = []<class V>(V x, V beta, V threshold) {
  const V z = x * beta;
  return z > threshold ? x : (relu(z) + SLEEF(log1p, u10)(decay(-simd::abs(z)))) / beta;
};

}  // namespace foreach::ops
