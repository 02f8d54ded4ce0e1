// Reads the signature column of the op table.
#include "dispatch/signature.h"

#include <algorithm>
#include <sstream>

namespace foreach {
namespace {

std::vector<Field> parse(const Op& op) {
  std::vector<Field> fields;
  std::istringstream sections{std::string(op.signature)};
  bool keyword_only = false;
  int kind = 0;
  for (std::string section; std::getline(sections, section, ';'); ++kind) {
    std::ranges::replace(section, ',', ' ');
    std::istringstream words(section);
    for (std::string word; words >> word;) {
      keyword_only |= word == "*";
      if (word == "*") continue;
      const size_t equals = std::min(word.find('='), word.size());
      const std::string fallback = equals < word.size() ? word.substr(equals + 1) : "";
      fields.push_back({word.substr(0, equals), fallback, Field::Kind(kind), keyword_only});
    }
  }
  return fields;
}

}  // namespace

const std::vector<Field>& fields_of(const Op& op) {
  static const auto all = [] {
    std::vector<std::vector<Field>> by_op;
    for (const Op& row : kOps) by_op.push_back(parse(row));
    return by_op;
  }();
  return all[index_of(op)];
}

bool has_variant(const Op& op, Variant variant) {
  if (variant == Variant::Functional) return true;
  if (op.family == "Total") return false;
  return variant == Variant::Out || (op.kind != Op::Kind::Reduction && op.name != "clone");
}

int self_index(const Op& op) { return op.typing == Typing::Select; }

Graph::Parameter::Role role_of(const Op& op, Variant variant, int field) {
  using Role = Graph::Parameter::Role;
  if (field >= op.operands) return Role::Scalar;
  const bool written = variant == Variant::InPlace && field == self_index(op);
  if (written || op.kind != Op::Kind::Elementwise) return Role::List;
  return field > 0 || op.has(kPower) ? Role::Operand : Role::List;
}

int output_count(const Op& op) { return op.name == "frexp" ? 2 : 1; }

}  // namespace foreach
