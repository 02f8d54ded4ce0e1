// Functors of the Exponential and Trigonometric families.
#pragma once

#include <numbers>

#include "ops/arithmetic.h"

namespace foreach::ops {

MKL_OR_SLEEF(log, Ln, u10);
MKL_OR_SLEEF(log2, Log2, u10);
MKL_OR_SLEEF(log10, Log10, u10);
MKL_OR_SLEEF(erf, Erf, u10);
MKL_OR_SLEEF(erfc, Erfc, u15);
MKL_OR_SLEEF(sin, Sin, u10);
MKL_OR_SLEEF(cos, Cos, u10);
MKL_OR_SLEEF(tan, Tan, u10);
MKL_OR_SLEEF(asin, Asin, u10);
MKL_OR_SLEEF(acos, Acos, u10);
MKL_OR_SLEEF(atan, Atan, u10);
MKL_OR_SLEEF(tanh, Tanh, u10);
DECLARE_MKL(Exp)

inline constexpr auto sleef_exp = SLEEF(exp, u10);
inline constexpr auto exp2 = SLEEF(exp2, u10);
inline constexpr auto expm1 = SLEEF(expm1, u10);
inline constexpr auto atan2 = SLEEF(atan2, u10);
inline constexpr auto atanh = SLEEF(atanh, u10);

// Some of Sleef's routines overflow early. Past `limit` in magnitude, the C library's serves.
template <class V>
V within(double limit, V x, auto vector_form, auto scalar_form) {
  const auto outside = simd::abs(x) > splat<V>(limit);
  if (!simd::any(outside)) return vector_form(x);
  return outside ? simd::each_lane(scalar_form, x) : vector_form(x);
}

#define SLEEF_WITHIN(name, float_limit, double_limit)                                 \
  []<class V>(V x) {                                                                  \
    return within(simd::kSingle<V> ? float_limit : double_limit, x, SLEEF(name, u10), \
                  [](double lane) { return std::name(lane); });                       \
  }
inline constexpr auto sinh = SLEEF_WITHIN(sinh, 88, 709);
inline constexpr auto cosh = SLEEF_WITHIN(cosh, 88, 709);
inline constexpr auto asinh = SLEEF_WITHIN(asinh, 1e18, 1e150);
inline constexpr auto acosh = SLEEF_WITHIN(acosh, 1e18, 1e150);
inline constexpr auto log1p = SLEEF_WITHIN(log1p, 1e37, 1e306);
inline constexpr auto lgamma = SLEEF_WITHIN(lgamma, 1e35, 1e304);

struct Exp {
  auto operator()(auto x, auto scale) const { return sleef_exp(x * scale); }

  template <class T>
  static bool shortcut(const Instruction& ins, char* const* slots, Span span) {
    if (!Unscaled::routine<T>()) return false;
    const char* in = slots[ins.in[0]];
    char* out = slots[ins.out];
    if (const T scale = simd::load<T>(slots[ins.in[1]]); scale != 1) {
      map_tile<T>([=](auto x) { return x * scale; }, in, out, span.count);
      in = out;
    }
    return Unscaled::run_mkl<T>(in, out, span.count);
  }

 private:
  using Unscaled = WithMkl<decltype(sleef_exp), vmsExp, vmdExp>;
};
inline constexpr Exp exp{};

// A standard normal value from two that are uniform in [0, 1), by Box and Muller's method.
inline constexpr auto gaussian = []<class V>(V u, V turn) {
  return sqrt(-2 * SLEEF(log, u10)(1 - u)) * SLEEF(cos, u35)(turn * splat<V>(2 * std::numbers::pi));
};

// The derivative of lgamma of this order plus one, in float64, for the derivative table.
inline constexpr auto polygamma = []<class V>(V x, V order) {
  constexpr int kMaxOrder = 8, kShift = 16;
  constexpr double kPi = std::numbers::pi;
  constexpr double kBernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730};
  if (!(order[0] >= 0 && order[0] <= kMaxOrder)) return splat<V>(NAN);
  const int n = order[0];
  const auto power = [](V base, int exponent) {
    V product = splat<V>(1);
    while (exponent--) product *= base;
    return product;
  };
  double factorial = 1;
  for (int k = 2; k <= n; ++k) factorial *= k;

  // Step up by the recurrence until the asymptotic series is good to the last bit.
  V z = x < 0 ? 1 - x : x, sum{};
  for (int step = 0; step < kShift; ++step, z += 1) sum += factorial * power(1 / z, n + 1);
  const V r = 1 / z;
  V term = factorial * power(r, n);
  sum += (n == 0 ? -log(z) : term / double(n)) + term * r / 2;
  for (int k = 1; double bernoulli : kBernoulli) {
    term *= r * r *
            (double(k == 1 ? n + 1 : (2 * k + n - 2) * (2 * k + n - 1)) / (2 * k * (2 * k - 1)));
    sum += bernoulli * term;
    ++k;
  }
  if (!simd::any(x < 0)) return n % 2 ? sum : -sum;

  // Reflection takes the nth derivative of the cotangent, which is a polynomial in it.
  double coefficients[kMaxOrder + 3] = {0, kPi};
  for (int k = 0; k < n; ++k) {
    double below = 0;
    for (int j = 0; j <= kMaxOrder + 1; ++j) {
      const double own = coefficients[j];
      coefficients[j] = -kPi * ((j + 1) * coefficients[j + 1] + (j - 1) * below);
      below = own;
    }
  }
  const V cotangent = 1 / tan(kPi * (x - round(x)));
  V pole{};
  for (int j = n + 1; j >= 0; --j) pole = pole * cotangent + coefficients[j];
  return x < 0 ? -sum - pole : n % 2 ? sum : -sum;
};

// A finite, non-zero x as mantissa * 2 ** exponent, with the mantissa's magnitude in [0.5, 1).
template <class V>
struct Decomposed {
  V mantissa;
  V exponent;

  explicit Decomposed(V x) {
    constexpr int kFractionBits = Limits<V>::digits - 1;
    const auto subnormal = simd::abs(x) < Limits<V>::min();
    const auto normal = simd::bits(subnormal ? x / Limits<V>::epsilon() : x);
    const auto field = simd::bits(splat<V>(Limits<V>::infinity()));
    const auto half = simd::bits(splat<V>(0.5));
    mantissa = std::bit_cast<V>((normal & ~field) | half);
    exponent = __builtin_convertvector(
        (((normal & field) - half) >> kFractionBits) - (subnormal & kFractionBits), V);
  }
};

template <class V>
simd::Mask<V> is_ordinary(V x) {
  return simd::is_finite(x) & (x != 0);
}

inline constexpr auto frexp = []<class V>(V x) {
  return is_ordinary(x) ? Decomposed<V>(x).mantissa : x;
};
inline constexpr auto frexp_exponent = []<class V>(V x) {
  return is_ordinary(x) ? Decomposed<V>(x).exponent : V{};
};
inline constexpr auto logb = []<class V>(V x) {
  const V edge = x == 0 ? splat<V>(-Limits<V>::infinity()) : simd::abs(x);
  return is_ordinary(x) ? Decomposed<V>(x).exponent - 1 : edge;
};
inline constexpr auto ilogb = []<class V>(V x) {
  return x != x ? splat<V>(INT32_MIN) : clamp(logb(x), splat<V>(INT32_MIN), splat<V>(INT32_MAX));
};

}  // namespace foreach::ops
