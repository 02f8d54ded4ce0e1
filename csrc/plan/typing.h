// PyTorch's dtype promotion, applied to a graph for one combination of argument types.
#pragma once

#include <span>

#include "plan/graph.h"

namespace foreach {

// In promotion, a lower category only counts if it is of a higher kind: bool, integer, float.
enum class Category : uint8_t { Number, ZeroDim, Dimensioned };

struct Type {
  DType dtype = DType::F32;
  Category category = Category::Number;
  bool scalar = false;  // one value for the entry, not one for each element
};

// The types of an entry's arguments, a byte each, and then the default dtype.
class Signature {
 public:
  Signature(size_t arguments, DType default_dtype) : bytes_(arguments + 1, 0) {
    bytes_.back() = index_of(default_dtype);
  }

  // Returns whether that changed anything.
  bool set(int argument, Type type) {
    const char byte =
        index_of(type.dtype) | static_cast<int>(type.category) << 4 | type.scalar << 6;
    return std::exchange(bytes_[argument], byte) != byte;
  }
  Type operator[](int argument) const {
    const char byte = bytes_[argument];
    return {DType(byte & 15), Category(byte >> 4 & 3), (byte >> 6) != 0};
  }
  DType default_dtype() const { return DType(bytes_.back()); }
  const std::string& key() const { return bytes_; }

 private:
  std::string bytes_;
};

struct TypedNode : Type {
  DType common = DType::F32;  // of an op's operands
};

// Raises what PyTorch would for dtypes that do not go together. `entry` is for the message.
std::vector<TypedNode> infer_types(const Graph& graph, const Signature& signature, size_t entry);

}  // namespace foreach
