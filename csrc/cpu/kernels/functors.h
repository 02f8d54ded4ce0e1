// The functor of each elementwise row, by its index in the op table.
#pragma once

#include "ops/activation.h"
#include "ops/logic.h"
#include "ops/op.h"
#include "ops/random.h"

namespace foreach::kernels {

template <int kIndex>
struct FunctorAt;

#define ELEMENTWISE(name, ...)                             \
  template <>                                              \
  struct FunctorAt<op_index(#name)> {                      \
    using type = std::remove_const_t<decltype(ops::name)>; \
  };
#define REDUCTION(...)
#define COMPOSED(...)
#include "ops/table.def"

template <int kIndex>
using Functor = typename FunctorAt<kIndex>::type;

}  // namespace foreach::kernels
