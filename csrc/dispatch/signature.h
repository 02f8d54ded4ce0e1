// The fields of an op's signature in the table.
#pragma once

#include <string>
#include <vector>

#include "compiler/graph.h"
#include "ops/op.h"

namespace foreach {

// op, op_ and op(..., out=).
enum class Variant { Functional, InPlace, Out };

struct Field {
  enum class Kind { Operand, Parameter, Option };
  std::string name;
  std::string fallback;  // the default, as Python; empty if there is none
  Kind kind;
  bool keyword_only;

  bool is_optional() const { return fallback == "None" || name == "nan"; }
};

// Operands, then parameters, then options.
const std::vector<Field>& fields_of(const Op& op);

bool has_variant(const Op& op, Variant variant);

// The operand that the in-place variant writes.
int self_index(const Op& op);

// What the graph accepts for an operand or a parameter.
Graph::Parameter::Role role_of(const Op& op, Variant variant, int field);

int output_count(const Op& op);

}  // namespace foreach
