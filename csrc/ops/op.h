// What a row of the op table says, for everything but the kernels.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/dtype.h"

namespace foreach {

// How the result's dtype follows from the common dtype of the operands.
enum class Typing : uint8_t {
  Same,
  Float,     // integers and bools become the default float
  Counting,  // bools become int64
  Int64,     // integers and bools become int64
  Bool,      // computed in the common dtype; the result is bool
  Truth,     // as Bool, but uint8 gives uint8
  Int32,     // computed as a float; the result is int32
  Index,     // computed in the common dtype; the result is int64
  Select,    // as Same, after a first operand that is bool
  Noise,     // float32, shaped as the last operand
  Last,      // the dtype of the last operand, shaped as the first
};

// The common dtypes that an op takes.
enum Domain : uint8_t { kFloats = 1, kIntegers = 2, kBools = 4, kNumbers = 3, kAll = 7 };

enum Flag : uint16_t {
  kWide = 1 << 0,           // computes in 64 bits, whatever the dtype
  kDivides = 1 << 1,        // an integer zero in the second operand is an error
  kWholeAlpha = 1 << 2,     // integer operands refuse a float parameter
  kNoBoolOperand = 1 << 3,  // refuses a bool operand even beside a number
  kFloatQuotient = 1 << 4,  // refuses two integers as its last two operands
  kNumbersFit = 1 << 5,     // a Python number must fit an integer result
  kPower = 1 << 6,          // a negative power is an error for integers, and in a norm of nothing
  kNeedsElements = 1 << 7,  // a reduction with no identity
  kDraws = 1 << 8,          // it is random: the last operand is not read, and the one before is an
                            // integer scalar, the key
  kWideIntegers = 1 << 9,   // computes integers in 64 bits
};

struct Accuracy {
  enum class Kind : uint8_t {
    Ulp,     // within `ulps` of the larger of the result and `floor`
    Terms,   // within `ulps` of the largest term of the sum, which may cancel
    Summed,  // within 1e-6 of the sum of magnitudes
  };
  Kind kind;
  double ulps;
  double floor;
};

namespace accuracy {
constexpr Accuracy ulp_above(double ulps, double floor) {
  return {Accuracy::Kind::Ulp, ulps, floor};
}
constexpr Accuracy ulp(double ulps) { return ulp_above(ulps, 0); }
constexpr Accuracy ulp_of_terms(double ulps) { return {Accuracy::Kind::Terms, ulps, 0}; }
inline constexpr Accuracy exact = ulp(0);
inline constexpr Accuracy rounded = ulp(0.5);
inline constexpr Accuracy summed = {Accuracy::Kind::Summed, 0, 0};
}  // namespace accuracy

// Counts the names in one `;`-separated section of a signature.
constexpr int count_names(std::string_view signature, int section) {
  int names = 0;
  bool at_start = true;
  for (char c : signature) {
    if (c == ';') --section;
    if (c == ';' || c == ',') {
      at_start = true;
    } else if (c != ' ' && at_start) {
      names += section == 0 && c != '*';
      at_start = false;
    }
  }
  return names;
}

struct Op {
  enum class Kind : uint8_t { Elementwise, Reduction, Composed };

  Kind kind;
  std::string_view name;
  std::string_view family;
  std::string_view signature;
  std::string_view summary;
  Typing typing = Typing::Same;
  unsigned domain = kAll;
  unsigned flags = 0;
  int cost = 0;
  Accuracy accuracy = accuracy::exact;
  int operands = count_names(signature, 0);
  int parameters = count_names(signature, 1);

  constexpr bool has(Flag flag) const { return flags & flag; }
  // Whether its functor is a few instructions, with no call and no shortcut.
  constexpr bool is_inline() const { return kind == Kind::Elementwise && cost <= 5; }
  constexpr bool makes_floats() const { return typing == Typing::Float || typing == Typing::Int32; }
  constexpr bool is_public() const { return family != "Variant" && family != "Internal"; }
};

#define FOREACH_ROW(kind, name, family, signature, typing, domain, flags, cost, bound, summary) \
  {Op::Kind::kind, #name,  #family, signature, summary,                                         \
   Typing::typing, domain, flags,   cost,      accuracy::bound},
#define ELEMENTWISE(...) FOREACH_ROW(Elementwise, __VA_ARGS__)
#define REDUCTION(...) FOREACH_ROW(Reduction, __VA_ARGS__)
#define COMPOSED(name, family, signature, summary) \
  {Op::Kind::Composed, #name, #family, signature, summary},
inline constexpr Op kOps[] = {
#include "ops/table.def"
};
#undef FOREACH_ROW

// Whether the op has a kernel for this compute type.
constexpr bool computes_in(const Op& op, DType type) {
  if (op.has(kWide) && size_of(type) < 8) return false;
  if (is_floating(type)) return op.domain & kFloats;
  if (op.has(kWideIntegers) && size_of(type) < 8) return false;
  return (op.domain & (kIntegers | kBools)) && !op.makes_floats();
}

constexpr int index_of(const Op& op) { return static_cast<int>(&op - kOps); }

// The row with this name, or -1.
constexpr int op_index(std::string_view name) {
  for (const Op& op : kOps) {
    if (op.name == name) return index_of(op);
  }
  return -1;
}

}  // namespace foreach
