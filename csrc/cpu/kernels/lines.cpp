// softmax and rms_norm. Each is written once, for a line along the vectors or across them.
#include "cpu/kernels/parts.h"
#include "ops/activation.h"
#include "ops/reducers.h"

namespace foreach::kernels {
namespace {

using simd::F64, simd::load, simd::splat;

// Sums are kept in float64, where a float32 vector is two.
template <class V>
struct WideSum {
  F64 halves[2] = {};

  void add(V x, auto term) {
    if constexpr (simd::kSingle<V>) {
      for (int h = 0; h < 2; ++h) halves[h] += term(simd::half_as_double(x, h));
    } else {
      halves[0] += term(x);
    }
  }

  V finished(auto finish) const {
    if constexpr (simd::kSingle<V>) {
      return simd::from_doubles(finish(halves[0]), finish(halves[1]));
    } else {
      return finish(halves[0]);
    }
  }
};

// With `kAcross` each lane is a line of its own. Without, one line fills the vectors in turn.
template <class T, bool kAcross>
class Line {
 public:
  using V = simd::Vec<T>;
  static constexpr int kLanes = simd::kLanes<V>;

  Line(const Lines& lines, int64_t index)
      : data_(reinterpret_cast<T*>(lines.data) + index * (kAcross ? 1 : lines.pitch)),
        length_(lines.length),
        vectors_(kAcross ? length_ : (length_ + kLanes - 1) / kLanes),
        step_(kAcross ? lines.pitch : kLanes) {}

  // Gives the lanes past the line's end a value that changes no result.
  void pad(T value) const {
    if constexpr (!kAcross) std::fill(data_ + length_, data_ + vectors_ * kLanes, value);
  }

  // It may pass over a NaN.
  V largest() const {
    V a = at(0), b = at(vectors_ - 1);
    for (int64_t i = 1; i + 1 < vectors_; i += 2) {
      a = simd::greater(a, at(i)), b = simd::greater(b, at(i + 1));
    }
    return whole(simd::greater(a, b), ops::either);
  }

  // `finish` of the sum of `term`, both in float64.
  V total(auto term, auto finish) const {
    WideSum<V> sum;
    constexpr int64_t kRun = 64;  // summing by runs keeps a long float64 line accurate
    for (int64_t first = 0; first < vectors_; first += kRun) {
      WideSum<V> run;
      for (int64_t i = first; i < std::min(first + kRun, vectors_); ++i) run.add(at(i), term);
      for (int h = 0; h < 2; ++h) sum.halves[h] += run.halves[h];
    }
    if constexpr (kAcross) return sum.finished(finish);
    return splat<V>(finish(whole(sum.halves[0] + sum.halves[1], ops::kPlus))[0]);
  }

  // Replaces each vector with `function(vector, its index)`.
  void map(auto function) const {
    for (int64_t i = 0; i < vectors_; ++i) simd::store(data_ + i * step_, function(at(i), i));
  }

  static V weight(const char* weights, int64_t i) {
    return kAcross ? splat<V>(load<T>(weights + i * sizeof(T))) : load<V>(weights + i * sizeof(V));
  }

 private:
  V at(int64_t i) const { return load<V>(data_ + i * step_); }

  template <class W>
  static W whole(W lanes, auto join) {
    return kAcross ? lanes : splat<W>(simd::fold_lanes(lanes, join));
  }

  T* data_;
  int64_t length_, vectors_, step_;
};

inline constexpr auto softmax = [](const auto& line, const Lines&) {
  line.pad(-INFINITY);
  const auto top = line.largest();
  line.map([=](auto x, int64_t) { return ops::decay(x - top); });
  const auto scale = line.total(ops::identity, ops::reciprocal);
  line.map([=](auto x, int64_t) { return x * scale; });
};

inline constexpr auto rms_norm = [](const auto& line, const Lines& lines) {
  line.pad(0);
  const double length = lines.length, epsilon = lines.epsilon;
  const auto scale =
      line.total(ops::square, [=](F64 sum) { return ops::rsqrt(sum / length + epsilon); });
  if (const char* weights = lines.weights) {
    line.map([&](auto x, int64_t i) { return x * scale * line.weight(weights, i); });
  } else {
    line.map([=](auto x, int64_t) { return x * scale; });
  }
};

template <class T, auto& normalise>
[[gnu::flatten]] void each_line(const Lines& lines) {
  if (lines.across) {
    using Across = Line<T, true>;
    for (int64_t i = 0; i < lines.count; i += Across::kLanes) normalise(Across(lines, i), lines);
  } else {
    for (int64_t i = 0; i < lines.count; ++i) normalise(Line<T, false>(lines, i), lines);
  }
}

template <auto& normalise>
void add(LineKernels& kernels) {
  kernels[index_of(DType::F32)] = each_line<float, normalise>;
  kernels[index_of(DType::F64)] = each_line<double, normalise>;
}

}  // namespace

void add_lines(KernelLibrary& library) {
  add<softmax>(library.softmax);
  add<rms_norm>(library.rms_norm);
}

}  // namespace foreach::kernels
