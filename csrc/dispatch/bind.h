// The graph for a call of a named op. Its arguments are the op's operands, parameters and outs.
#pragma once

#include <ATen/core/ivalue.h>

#include "dispatch/signature.h"

namespace foreach {

// What selects among the graphs of one op.
struct Options {
  uint32_t absent = 0;  // bit f: the operand or parameter f is None
  std::string method;   // rounding_mode or approximate
  std::optional<c10::ScalarType> dtype;
  std::optional<std::vector<int64_t>> dims;
  std::optional<c10::MemoryFormat> format;
  bool keepdim = false;
  bool stack = false;

  // Takes the value as a schema would pass it.
  void set(const Op& op, std::string_view name, const c10::IValue& value);

  bool operator==(const Options&) const = default;
};

const Graph& graph_for(const Op& op, Variant variant, const Options& options);

}  // namespace foreach
