// Translates between ATen's scalar types and the kernels' dtypes.
#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <optional>

#include "core/dtype.h"

namespace foreach {

inline constexpr c10::ScalarType kScalarTypes[kDTypes] = {
    c10::kFloat, c10::kDouble,   c10::kInt,           c10::kLong,       c10::kBool,
    c10::kChar,  c10::kByte,     c10::kShort,         c10::kUInt16,     c10::kUInt32,
    c10::kHalf,  c10::kBFloat16, c10::kFloat8_e4m3fn, c10::kFloat8_e5m2};

constexpr c10::ScalarType scalar_type(DType type) { return kScalarTypes[index_of(type)]; }

inline std::optional<DType> native_dtype(c10::ScalarType type) {
  static constexpr auto table = [] {
    std::array<std::optional<DType>, c10::NumScalarTypes> by_scalar_type{};
    for (int i = 0; i < kDTypes; ++i) by_scalar_type[static_cast<int>(kScalarTypes[i])] = DType(i);
    return by_scalar_type;
  }();
  return table[static_cast<int>(type)];
}

// As Python spells it, without "torch.".
inline std::string dtype_name(c10::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}
inline std::string dtype_name(DType type) { return dtype_name(scalar_type(type)); }

}  // namespace foreach
