// Writes the graph text of each named op; see Note [Graph text].
#include "dispatch/bind.h"

#include <atomic>

#include "compiler/dtypes.h"
#include "core/errors.h"

namespace foreach {
namespace {

class Binder {
 public:
  Binder(const Op& op, Variant variant, const Options& options)
      : op_(op),
        variant_(variant),
        options_(options),
        name_(c10::str(op.name, variant == Variant::InPlace ? "_" : "")),
        text_("name " + name_) {}

  std::string text() && {
    constexpr const char* kRoles[] = {"list", "operand", "scalar"};
    std::vector<int> inputs, outs;
    for (int f = 0; f < op_.operands + op_.parameters; ++f) {
      inputs.push_back(
          value(kRoles[static_cast<int>(role_of(op_, variant_, f))], fields_of(op_)[f].name));
    }
    const bool reduces = op_.kind == Op::Kind::Reduction;
    for (int k = 0; variant_ == Variant::Out && k < output_count(op_); ++k) {
      outs.push_back(value(reduces ? "scalar" : "out", k == 0 ? "out" : "exponents"));
    }
    if (variant_ == Variant::InPlace) outs = {self_index(op_)};

    const std::vector<int> results =
        op_.kind == Op::Kind::Composed ? compose(inputs) : apply(inputs);
    for (size_t k = 0; k < outs.size(); ++k)
      say("write", value("assign", results[k], outs[k]), outs[k]);
    for (size_t k = 0; outs.empty() && k < results.size(); ++k) say("return", results[k]);

    if ((options_.dims || options_.keepdim || options_.stack) && !outs.empty()) {
      fail<c10::TypeError>(name_, "out cannot be combined with dim, keepdim or stack");
    }
    if (options_.stack && (options_.dims || options_.keepdim)) {
      fail<c10::TypeError>(name_,
                           "stack joins 0-d results, so it cannot be combined with dim or keepdim");
    }
    if (options_.dims || options_.keepdim)
      say("dims", c10::Join(" ", options_.dims.value_or(std::vector<int64_t>{})));
    if (options_.keepdim) say("keepdim");
    if (options_.stack) say("stack");
    if (op_.family == "Total") say("total");
    if (options_.format && outs.empty()) say("format", format_name(*options_.format));
    return std::move(text_);
  }

 private:
  static const char* format_name(c10::MemoryFormat format) {
    if (format == c10::MemoryFormat::Contiguous) return "contiguous_format";
    return format == c10::MemoryFormat::ChannelsLast ? "channels_last" : "channels_last_3d";
  }

  void say(std::string_view head, const auto&... words) {
    text_ += c10::str("; ", head);
    ((text_ += c10::str(" ", words)), ...);
  }

  int value(std::string_view head, const auto&... words) {
    say(head, words...);
    return values_++;
  }

  bool absent(int field) const { return options_.absent >> field & 1; }

  std::vector<int> apply(std::vector<int> inputs) {
    std::string row(op_.name);
    if (!options_.method.empty()) {
      row += "_" + options_.method;
      const int index = op_index(row);
      if (index < 0 || kOps[index].family != "Variant") {
        fail(name_, fields_of(op_).back().name, " cannot be '", options_.method, "'");
      }
    }
    if (options_.dtype) inputs[0] = value("to", dtype_name(*options_.dtype), inputs[0]);
    if (op_.name == "clamp" && (absent(1) || absent(2))) {
      if (absent(1) && absent(2)) fail(name_, "at least one of min and max must not be None");
      row = absent(1) ? "clamp_max" : "clamp_min";
      inputs.erase(inputs.begin() + (absent(1) ? 1 : 2));
    }
    if (op_.name == "nan_to_num") {
      if (absent(1)) inputs[1] = value("float", 0);
      if (absent(2)) inputs[2] = value("highest", 0);
      if (absent(3)) inputs[3] = value("lowest", 0);
    }
    std::vector<int> results{value(row, c10::Join(" ", inputs))};
    if (op_.name == "frexp") results.push_back(value("frexp_exponent", 0));
    return results;
  }

  std::vector<int> compose(const std::vector<int>& inputs) {
    if (op_.name == "all_finite") return {value("all", value("isfinite", 0))};
    if (op_.family == "Total")
      return {value(op_.name.substr(sizeof "total"), c10::Join(" ", inputs))};
    if (op_.name == "clone") return {0};
    return {value("like", op_.name == "zero" ? value("int", 0) : 1, 0)};
  }

  const Op& op_;
  Variant variant_;
  const Options& options_;
  std::string name_;
  std::string text_;
  int values_ = 0;
};

}  // namespace

void Options::set(const Op& op, std::string_view name, const c10::IValue& value) {
  const auto require = [&](bool holds, const char* wanted) {
    if (!holds) fail<c10::TypeError>(op.name, name, " must be ", wanted);
  };
  if (name == "keepdim" || name == "stack" || name == "non_blocking") {
    require(value.isBool(), "a bool");
    if (name != "non_blocking") (name == "stack" ? stack : keepdim) = value.toBool();
  } else if (value.isNone()) {
    return;
  } else if (name == "dim") {
    require(value.isInt() || value.isIntList(), "an int or a sequence of ints");
    dims = value.isInt() ? std::vector{value.toInt()} : value.toIntVector();
    if (dims->empty()) dims.reset();
  } else if (name == "dtype") {
    require(value.isInt() && value.toInt() >= 0 && value.toInt() < c10::NumScalarTypes,
            "a torch.dtype");
    dtype = value.toScalarType();
  } else if (name == "memory_format") {
    require(value.isInt() && value.toInt() >= 0 &&
                value.toInt() < static_cast<int>(c10::MemoryFormat::NumOptions),
            "a torch.memory_format");
    if (value.toMemoryFormat() != c10::MemoryFormat::Preserve) format = value.toMemoryFormat();
  } else {
    require(value.isString(), "a string");
    if (name != "approximate" || value.toStringRef() != "none") method = value.toStringRef();
  }
}

const Graph& graph_for(const Op& op, Variant variant, const Options& options) {
  if (options != Options{}) return lasting_graph(Binder(op, variant, options).text());
  static std::atomic<const Graph*> plain[kMaxOps][3];
  std::atomic<const Graph*>& known = plain[index_of(op)][static_cast<int>(variant)];
  if (!known) known = &lasting_graph(Binder(op, variant, options).text());
  return *known;
}

}  // namespace foreach
