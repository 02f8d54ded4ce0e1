// Turns the steps of a pass, each with a register of its own, into instructions over few buffers.
#pragma once

#include <optional>

#include "cpu/code.h"
#include "ops/op.h"

namespace foreach {

struct Register {
  enum class Kind : uint8_t { Port, Cell, Partial, Tile };
  Kind kind;
  int index;
  DType dtype;
  std::optional<int32_t> known;  // what a cell holds, if that is a constant int32

  bool operator==(const Register&) const = default;
};

struct Step {
  Kernel kernel;
  Register out;  // a tile has the index of the step that makes it
  std::vector<Register> in;
  const Op* op = nullptr;  // null for a conversion, a copy or a fill
  Value::Kind kind = Value::Kind::Convert;
};

inline int cost_of(const Step& step) {
  if (step.kind == Value::Kind::Pack || step.kind == Value::Kind::Unpack) return 3;
  return step.op ? step.op->cost * size_of(step.in[0].dtype) / 4 + 1 : 1;
}

struct Store {
  Register value;  // in the port's dtype
  int port;
};

// Fills in the instructions, accesses, constants, buffers and cost of a pass whose reductions are
// known.
void schedule(std::vector<Step> steps, std::vector<Store> stores, const Code& code, Pass& pass);

}  // namespace foreach
