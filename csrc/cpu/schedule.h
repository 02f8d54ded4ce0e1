// Turns the steps of a pass, each with a register of its own, into instructions over few buffers.
#pragma once

#include "cpu/code.h"
#include "ops/op.h"

namespace foreach {

struct Register {
  enum class Kind : uint8_t { Port, Cell, Partial, Tile };
  Kind kind;
  int index;
  DType dtype;

  bool operator==(const Register&) const = default;
};

struct Step {
  Kernel kernel;
  Register out;  // a tile has the index of the step that makes it
  std::vector<Register> in;
  const Op* op = nullptr;  // null for a conversion, a copy or a fill
  Value::Kind kind = Value::Kind::Convert;

  bool packs() const { return kind == Value::Kind::Pack || kind == Value::Kind::Unpack; }
};

inline int cost_of(const Step& step) {
  if (step.packs()) return 4;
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
