// One field of an op comes in several forms, and each form is an overload with aten's name for it.
#include "dispatch/schemas.h"

#include <algorithm>

namespace foreach {
namespace {

using Form = Argument::Form;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name);
}

// aten's `_foreach` schemas name an argument after its form, though not consistently.
std::string aten_name(const Op& op, const std::string& name, Form form) {
  if (name == "weight" && form == Form::List) return "weights";
  if (name == "value" && op.family == "Core" && form != Form::Number) return "scalars";
  if (name == "other" && form == Form::Number) return "scalar";
  if (name == "other" && form == Form::Numbers) return "scalars";
  return name;
}

void add_overloads(const Op& op, Variant variant, std::vector<Overload>& all) {
  const std::vector<Field>& fields = fields_of(op);
  const auto add = [&](std::string name, std::initializer_list<std::pair<int, Form>> forms) {
    if (variant == Variant::Out) name += name.empty() ? "out" : "_out";
    Overload& overload = all.emplace_back(Overload{&op, variant, name});
    overload.forms = std::string(op.operands, 'L') + std::string(op.parameters, 'N');
    for (const Field& field : fields) overload.names.push_back(field.name);
    for (const auto& [field, form] : forms) {
      overload.forms[field] = static_cast<char>(form);
      overload.names[field] = aten_name(op, fields[field].name, form);
    }
  };
  // Tensor goes first: torch.ops would take a 0-d tensor for a number, and drop its gradient.
  constexpr std::pair<const char*, Form> kForms[] = {{"Tensor", Form::Tensor},
                                                     {"List", Form::List},
                                                     {"ScalarList", Form::Numbers},
                                                     {"Scalar", Form::Number}};
  const int last = op.operands - 1, first_parameter = op.operands;

  if (op.kind == Op::Kind::Elementwise && last > 0 && !(last == 2 && op.parameters)) {
    for (const auto& [name, form] : kForms) {
      if (form == Form::List && op.parameters) add("ListTensor", {{first_parameter, Form::Tensor}});
      const int also = fields[last - 1].fallback == "None" ? last - 1 : last;  // clamp's bounds
      add(name, {{also, form}, {last, form}});
    }
    if (op.has(kPower) && variant != Variant::InPlace) add("ScalarAndTensor", {{0, Form::Number}});
  } else if (op.parameters && op.family != "Total") {
    const bool named = is_one_of(op.name, {"addcmul", "addcdiv", "norm", "powsum", "fill"});
    for (const auto& [name, form] : kForms) {
      if (form != Form::List)
        add(form != Form::Number || named ? name : "", {{first_parameter, form}});
    }
  } else {
    add("", {});
  }
}

std::string type_of(const Field& field, char form) {
  if (field.kind == Field::Kind::Option) {
    if (field.name == "dim") return "int[1]?";
    if (field.name == "dtype") return "ScalarType?";
    if (field.name == "memory_format") return "MemoryFormat?";
    return field.fallback == "False" ? "bool" : field.fallback == "None" ? "str?" : "str";
  }
  const std::string element = form == 'L' || form == 'T' ? "Tensor" : "Scalar";
  return form == 'L' || form == 'M' ? element + "[]"
         : field.is_optional()      ? element + "?"
                                    : element;
}

}  // namespace

std::string Overload::qualified_name() const {
  return c10::str(op->name, variant == Variant::InPlace ? "_" : "", name.empty() ? "" : ".", name);
}

std::string Overload::schema() const {
  const std::vector<Field>& fields = fields_of(*op);
  std::vector<std::string> parts;
  bool keyword_only = false;
  for (int f = 0; f < std::ssize(fields); ++f) {
    if (fields[f].keyword_only && !std::exchange(keyword_only, true)) parts.push_back("*");
    const bool written = variant == Variant::InPlace && f == self_index(*op);
    const char form = f < std::ssize(forms) ? forms[f] : 'N';
    const std::string type = written ? "Tensor(a!)[]" : type_of(fields[f], form);
    const bool has_default = !fields[f].fallback.empty() &&
                             (form == 'N' || (form == 'T' && fields[f].fallback == "None"));
    parts.push_back(type + " " + names[f] + (has_default ? "=" + fields[f].fallback : ""));
  }
  std::string returns = "()";
  if (variant == Variant::Out) {
    if (!keyword_only) parts.push_back("*");
    parts.push_back("Tensor(a!)[] out");
    if (output_count(*op) == 2) parts.push_back("Tensor(b!)[] exponents");
  } else if (variant == Variant::Functional) {
    returns = op->family == "Total"    ? "Tensor"
              : output_count(*op) == 2 ? "(Tensor[], Tensor[])"
                                       : "Tensor[]";
  }
  return c10::str(qualified_name(), "(", c10::Join(", ", parts), ") -> ", returns);
}

const std::vector<Overload>& overloads() {
  static const auto all = [] {
    std::vector<Overload> list;
    for (const Op& op : kOps) {
      for (Variant variant : {Variant::Functional, Variant::InPlace, Variant::Out}) {
        if (op.is_public() && has_variant(op, variant)) add_overloads(op, variant, list);
      }
    }
    return list;
  }();
  return all;
}

}  // namespace foreach
