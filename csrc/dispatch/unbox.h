// From the dispatcher's stack to a call. The call borrows from the stack.
#pragma once

#include <ATen/core/ivalue.h>

#include "dispatch/schemas.h"

namespace foreach {

Call unbox(const Overload& overload, c10::ArrayRef<c10::IValue> values);

// For foreach::fused and foreach::fused_, whose arguments library.cpp describes.
Call unbox_fused(bool writes, c10::ArrayRef<c10::IValue> values);

// A list of results, as the stack holds it.
c10::List<at::Tensor> box(std::vector<at::TensorBase> tensors);

}  // namespace foreach
