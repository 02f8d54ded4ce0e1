// Errors that name the op, the argument and the entry.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/Exception.h>

#include <string>
#include <string_view>

namespace foreach {

// `Error` is c10::Error, which Python sees as RuntimeError, or one of its subclasses.
template <class Error = c10::Error, class... Parts>
[[noreturn, gnu::noinline, gnu::cold]] void fail(std::string_view op, const Parts&... parts) {
  throw Error({__func__, __FILE__, __LINE__}, c10::str("foreach.", op, ": ", parts...));
}

// A shape as Python prints a tuple.
inline std::string shape_text(c10::IntArrayRef shape) {
  return c10::str("(", c10::Join(", ", shape), shape.size() == 1 ? ",)" : ")");
}

}  // namespace foreach
