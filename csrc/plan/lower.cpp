// Chooses compute types, inserts conversions, and divides a graph into stages and passes.
//
// Note [Passes]
// A node's stage is the number of reductions that must finish before it can start. Scalar nodes
// run once an entry, in 64 bits, in their stage. A pass recomputes the elementwise values that it
// needs from the arguments, so nothing the size of a tensor is ever kept. That is sound because
// only the last pass writes.
#include "plan/lower.h"

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <bit>
#include <map>

#include "cpu/library.h"
#include "plan/dtypes.h"
#include "plan/errors.h"
#include "plan/schedule.h"

namespace foreach {
namespace {

using Kind = Node::Kind;
using Where = Register::Kind;

std::pair<double, double> finite_range(DType type) {
  constexpr double kHighest[kDTypes] = {std::numeric_limits<float>::max(),
                                        std::numeric_limits<double>::max(),
                                        INT32_MAX,
                                        0x1p63,
                                        1,
                                        INT8_MAX,
                                        UINT8_MAX,
                                        INT16_MAX,
                                        UINT16_MAX,
                                        UINT32_MAX,
                                        65504,
                                        0x1.fep127,
                                        448,
                                        57344};
  const double highest = kHighest[index_of(type)];
  // PyTorch lets a negative number wrap around into an unsigned type.
  const bool signed_integer = !is_floating(type) && c10::isSignedType(scalar_type(type));
  return {-highest - signed_integer, highest};
}

class Lowering {
 public:
  Lowering(const Graph& graph, std::vector<TypedNode> types)
      : graph_(graph),
        types_(std::move(types)),
        values_(types_.size()),
        stage_(types_.size()),
        uses_(types_.size()) {
    for (int n : live_nodes()) {
      for (int input : values_read(n)) ++uses_[input];
    }
  }

  Program run() && {
    declare_arguments();
    const int passes = count_passes();
    program_.passes.resize(passes);
    program_.stages.resize(passes + 1);
    for (int stage = 0; stage <= passes; ++stage) {
      for (int n : live_nodes()) {
        if (types_[n].scalar && stage_[n] == stage && !values_[n]) values_[n] = compute(n);
      }
      check_scalar_divisors(stage);
      if (stage < passes) lower_pass(stage, stage == passes - 1);
    }
    for (const auto& [port, node] : scalar_sinks_) {
      program_.scalar_outputs.push_back({port, as(*values_[node], port.dtype).index});
    }
    // A check of integer divisors is a second reduction, which cpu/groups.cpp has no place for.
    if (graph_.dims && (passes != 1 || program_.divides_integers)) {
      fail(graph_.name, "dims need a program of one pass that divides no integers");
    }
    return std::move(program_);
  }

 private:
  std::vector<int> live_nodes() const {
    std::vector<int> live;
    for (size_t n = 0; n < graph_.nodes.size(); ++n) {
      if (graph_.nodes[n].live) live.push_back(n);
    }
    return live;
  }

  // The inputs whose values a node reads. The others only lend it a dtype or a shape.
  std::span<const int> values_read(int n) const {
    const Node& node = graph_.nodes[n];
    if (node.kind == Kind::Highest || node.kind == Kind::Lowest) return {};
    if (node.kind == Kind::Dither) return std::span(node.inputs).first(2);
    return std::span(node.inputs).first(node.op ? node.inputs.size() : !node.inputs.empty());
  }

  // The node that is the integer divisor of node n, or -1.
  int divisor_of(int n) const {
    const Node& node = graph_.nodes[n];
    return node.op && node.op->has(kDivides) && !is_floating(types_[n].common) ? node.inputs[1]
                                                                               : -1;
  }

  void declare_arguments() {
    std::vector<int> port_of(graph_.parameters.size());
    for (int argument : graph_.used) {
      const int n = graph_.parameters[argument].node;
      const Port port{types_[n].dtype, false, argument};
      if (types_[n].scalar) {
        values_[n] = new_cell(port.dtype, 0);
        program_.scalar_inputs.push_back({port, values_[n]->index});
      } else {
        port_of[argument] = program_.ports.size();
        values_[n] = Register{Where::Port, port_of[argument], port.dtype};
        program_.ports.push_back(port);
      }
    }
    for (const auto [n, argument] : graph_.sinks) {
      if (argument >= 0) {
        const Type target = types_[graph_.parameters[argument].node];
        if (target.scalar) {
          scalar_sinks_.push_back({{target.dtype, false, argument}, n});
        } else {
          element_sinks_.push_back({port_of[argument], n});
        }
        continue;
      }
      const DType dtype = types_[n].dtype;
      const int output = program_.result_types.size();
      program_.result_types.push_back(dtype);
      if (types_[n].scalar) {
        const bool gathered = graph_.gather != Graph::Gather::None;
        scalar_sinks_.push_back({{gathered ? wide_type(dtype) : dtype, true, output}, n});
      } else {
        element_sinks_.push_back({program_.ports.size(), n});
        program_.ports.push_back({dtype, true, output});
      }
    }
  }

  int count_passes() {
    int passes = 0, first_to_write = 0;
    for (int n : live_nodes()) {
      for (int input : values_read(n)) stage_[n] = std::max(stage_[n], stage_[input]);
      stage_[n] += graph_.nodes[n].reduces();
      passes = std::max(passes, stage_[n]);
      if (const int divisor = divisor_of(n); divisor >= 0) {
        program_.divides_integers = true;
        first_to_write = std::max(first_to_write, stage_[divisor] + !types_[divisor].scalar);
      }
    }
    passes = std::max(passes, first_to_write);
    for (const auto& [port, n] : element_sinks_) {
      passes = std::max({passes, stage_[n] + 1, first_to_write + 1});
    }
    return passes;
  }

  void check_scalar_divisors(int stage) {
    for (int n : live_nodes()) {
      const int divisor = divisor_of(n);
      if (divisor < 0 || !types_[divisor].scalar || stage_[divisor] != stage) continue;
      program_.stages[stage].divisors.push_back(operand(n, divisor, DType::I64).index);
    }
  }

  void lower_pass(int index, bool last) {
    pass_ = index;
    const auto reduces_here = [&](int n) {
      return graph_.nodes[n].reduces() && stage_[n] == index + 1;
    };
    const auto checks_here = [&](int n) {
      const int divisor = divisor_of(n);
      return divisor >= 0 && !types_[divisor].scalar && stage_[divisor] == index;
    };
    const std::vector<int> live = live_nodes();
    std::vector<bool> needed(graph_.nodes.size());
    for (const auto& [port, n] : element_sinks_) needed[n] = last;
    for (auto n = live.rbegin(); n != live.rend(); ++n) {
      if (checks_here(*n)) needed[divisor_of(*n)] = true;
      if (reduces_here(*n) || (needed[*n] && !types_[*n].scalar)) {
        for (int input : values_read(*n)) needed[input] = true;
      }
    }
    std::vector<Store> stores;
    for (int n : live) {
      if (checks_here(n)) {
        const Register divisor = operand(n, divisor_of(n), compute_type(types_[n].common));
        const Register all = reduce(kOps[op_index("all")], {divisor}, divisor.dtype, DType::I64);
        program_.stages[index + 1].divisors.push_back(all.index);
      }
      const bool elementwise = needed[n] && !types_[n].scalar && graph_.nodes[n].argument < 0;
      if (elementwise || reduces_here(n)) values_[n] = compute(n);
    }
    for (const auto& [port, n] : element_sinks_) {
      if (!last) break;
      const DType dtype = program_.ports[port].dtype;
      stores.push_back({as(spread(*values_[n], dtype), dtype), port});
    }
    schedule(std::exchange(steps_, {}), std::move(stores), program_, program_.passes[index]);
    std::erase_if(conversions_, [](const auto& known) { return known.second.kind != Where::Cell; });
  }

  Register compute(int n) {
    const Node& node = graph_.nodes[n];
    const TypedNode& type = types_[n];
    if (node.kind == Kind::Number) {
      return type.dtype == DType::F64 ? literal(node.number.toDouble())
                                      : literal(node.number.toLong());
    }
    if (node.kind == Kind::Highest || node.kind == Kind::Lowest) {
      const auto [lowest, highest] = finite_range(types_[node.inputs[0]].dtype);
      return literal(node.kind == Kind::Highest ? highest : lowest);
    }
    const Register first = *values_[node.inputs[0]];
    switch (node.kind) {
      case Kind::Apply: return apply(n);
      case Kind::Noise: program_.row_major = true; return noise(first);
      case Kind::Dither: return dither(first, *values_[node.inputs[1]], type.dtype);
      case Kind::Like:
        require_fit(node.inputs[0], type.dtype);
        return as(type.scalar ? first : spread(first, type.dtype), type.dtype);
      case Kind::Widen: return first;
      case Kind::Assign:
        if (is_floating(type.dtype) && is_floating(first.dtype)) return first;
        [[fallthrough]];
      default: return as(first, type.dtype);
    }
  }

  Register apply(int n) {
    const Node& node = graph_.nodes[n];
    const TypedNode& type = types_[n];
    const bool flips_bools = node.op->name == "bitwise_not" && type.common == DType::Bool;
    const Op& op = flips_bools ? kOps[op_index("logical_not")] : *node.op;
    DType compute = compute_type(type.common);
    if ((type.scalar && !node.reduces()) || !computes_in(op, compute)) compute = wide_type(compute);
    const DType loaded = node.reduces() ? reduced_as(node, compute) : compute;

    std::vector<Register> inputs;
    for (int input : node.inputs) {
      const bool is_parameter = std::ssize(inputs) >= op.operands;
      if (is_parameter || op.has(kNumbersFit)) require_fit(input, type.common);
      inputs.push_back(is_parameter && node.reduces() ? as(*values_[input], DType::F64)
                                                      : operand(n, input, loaded));
    }
    if (node.reduces()) {
      program_.row_major |= op.typing == Typing::Index;
      const bool is_index = op.typing == Typing::Index;
      const Register result =
          reduce(op, inputs, compute, is_index ? DType::I64 : wide_type(compute));
      return is_floating(type.dtype) ? result : as(result, type.dtype);
    }
    if (op.has(kPower) && !is_floating(type.common)) {
      require(node.inputs[1], 0, INFINITY, "and integers cannot be raised to a negative power");
    }
    if (op.name == "mul" && inputs[0].kind == Where::Cell)
      std::swap(inputs[0], inputs[1]);  // tiles first
    if (const auto contracted = contract(node, inputs)) return *contracted;
    const Register result =
        emit(kernels().ops[index_of(op)].elementwise[index_of(compute)], compute, inputs, &op);
    // Floats stay unrounded, and truth values are 0 or 1 already. Integers wrap around.
    return is_floating(type.dtype) || op.typing == Typing::Bool ? result : as(result, type.dtype);
  }

  // Merges a product or a quotient into the sum that uses it. If nothing else needs the product,
  // the scheduler then drops its step.
  std::optional<Register> contract(const Node& node, const std::vector<Register>& inputs) {
    const bool adds = node.op->name == "add";
    if ((!adds && node.op->name != "sub") || !is_floating(inputs[0].dtype)) return std::nullopt;
    const Node& alpha = graph_.nodes[node.inputs[2]];
    if (alpha.kind != Kind::Number || !alpha.number.equal(1)) return std::nullopt;
    for (int term = 1; term >= (adds ? 0 : 1); --term) {
      if (inputs[term].kind != Where::Tile) continue;
      const Step step = steps_[inputs[term].index];
      if (!step.op || (step.op->name != "mul" && step.op->name != "div")) continue;
      const Register rest = inputs[1 - term];
      const bool multiplies = step.op->name == "mul";
      if (multiplies && step.in[1].kind == Where::Cell)
        return emit_op(node.op->name, {rest, step.in[0], step.in[1]});
      if (!multiplies && uses_[node.inputs[term]] > 1) continue;  // it would divide twice
      const std::string_view name = multiplies ? "addcmul" : "addcdiv";
      // Both start by scaling their first factor, so that step merges too, with the same bits.
      if (const Step* scaling = adds ? scaling_of(step.in[0]) : nullptr)
        return emit_op(name, {rest, scaling->in[0], step.in[1], scaling->in[1]});
      const Register sign = as(literal(adds ? 1.0 : -1.0), rest.dtype);
      return emit_op(name, {rest, step.in[0], step.in[1], sign});
    }
    return std::nullopt;
  }

  // The step that makes this value, if it multiplies a tile by a scalar.
  const Step* scaling_of(Register value) const {
    const Step* step = value.kind == Where::Tile ? &steps_[value.index] : nullptr;
    const bool scales =
        step && step->op && step->op->name == "mul" && step->in[1].kind == Where::Cell;
    return scales ? step : nullptr;
  }

  // Input `input` of node n, in the compute type. As in PyTorch, an integer that is wider than
  // the op's dtype first wraps around into it.
  Register operand(int n, int input, DType compute) {
    const DType common = types_[n].common;
    const bool may_wrap = !is_floating(common) && types_[input].category != Category::Dimensioned;
    return as(may_wrap ? as(*values_[input], common) : *values_[input], compute);
  }

  void require(int n, double lowest, double highest, const char* complaint) {
    const int argument = graph_.nodes[n].argument;
    if (argument >= 0 && types_[n].category == Category::Number) {
      program_.checks.push_back({argument, lowest, highest, complaint});
    }
  }

  void require_fit(int n, DType dtype) {
    if (is_floating(dtype) || dtype == DType::Bool) return;
    const auto [lowest, highest] = finite_range(dtype);
    require(n, lowest, highest, "which the entry's dtype cannot hold without overflow");
  }

  // The dtype in which a reduction takes its operands: their own, if its kernel can widen that.
  DType reduced_as(const Node& node, DType compute) const {
    const DType own = values_[node.inputs[0]]->dtype;
    const Reducer& reducer = kernels().ops[index_of(*node.op)].reducer[index_of(compute)];
    const bool alike = values_[node.inputs[node.op->operands - 1]]->dtype == own;
    return alike && reducer.accumulate[index_of(own)] ? own : compute;
  }

  Register reduce(const Op& op, const std::vector<Register>& inputs, DType compute,
                  DType result_type) {
    const Reducer& reducer = kernels().ops[index_of(op)].reducer[index_of(compute)];
    auto& reductions = program_.passes[pass_].reductions;
    const Register partial{Where::Partial, static_cast<int>(reductions.size()), DType::Bool};
    const Register result = new_cell(result_type, pass_ + 1);
    reductions.push_back(
        {&reducer, op.parameters ? inputs.back().index : -1, result.index, result_type});
    steps_.push_back({reducer.accumulate[index_of(inputs[0].dtype)], partial, inputs, &op});
    program_.reduces = true;
    return result;
  }

  Register noise(Register key) {
    program_.draws = true;
    return emit(kernels().noise, DType::F32, {as(key, DType::I64)}, nullptr, true);
  }

  Register dither(Register value, Register key, DType dtype) {
    const bool narrow = is_floating(dtype) && !is_compute(dtype);
    if (!narrow || value.dtype == dtype || value.kind == Where::Cell) return as(value, dtype);
    value = as(value, DType::F32);
    program_.draws = true;
    if (dtype == DType::BF16)
      return emit(kernels().dither_bfloat16, dtype, {value, as(key, DType::I64)});
    const auto [epsilon, smallest] = dtype == DType::F16    ? std::pair(0x1p-10, 0x1p-24)
                                     : dtype == DType::E4M3 ? std::pair(0x1p-3, 0x1p-9)
                                                            : std::pair(0x1p-2, 0x1p-16);
    return as(emit_op("round_stochastic", {value, noise(key), as(literal(epsilon), DType::F32),
                                           as(literal(smallest), DType::F32)}),
              dtype);
  }

  // A tile from the elementwise op of this name. The inputs are in one compute type.
  Register emit_op(std::string_view name, const std::vector<Register>& inputs) {
    const int row = op_index(name);
    const DType compute = inputs[0].dtype;
    return emit(kernels().ops[row].elementwise[index_of(compute)], compute, inputs, &kOps[row],
                true);
  }

  // A tile for a value that may be a scalar, rounded to `dtype` first if so.
  Register spread(Register value, DType dtype) {
    if (value.kind != Where::Cell) return value;
    return emit(kernels().movers[size_of(dtype)].fill, dtype, {as(value, dtype)}, nullptr, true);
  }

  Register as(Register value, DType dtype) {
    if (value.dtype == dtype) return value;
    if (!is_compute(value.dtype) && !is_compute(dtype))
      value = as(value, compute_type(value.dtype));
    const auto key = std::tuple(value.kind, value.index, dtype);
    if (!conversions_.contains(key)) {
      conversions_[key] =
          emit(kernels().convert[index_of(value.dtype)][index_of(dtype)], dtype, {value});
    }
    return conversions_[key];
  }

  // A step on scalars alone joins the first stage that has them all. Any other joins the pass.
  Register emit(Kernel kernel, DType dtype, const std::vector<Register>& inputs,
                const Op* op = nullptr, bool makes_tile = false) {
    TORCH_INTERNAL_ASSERT(kernel && inputs.size() <= kMaxInputs);
    if (makes_tile ||
        !std::ranges::all_of(inputs, [](Register r) { return r.kind == Where::Cell; })) {
      const Register out{Where::Tile, static_cast<int>(steps_.size()), dtype};
      steps_.push_back({kernel, out, inputs, op});
      return out;
    }
    Instruction ins{kernel};
    int stage = 0;
    for (Register input : inputs) {
      ins.in[ins.arity++] = input.index;
      stage = std::max(stage, cell_stage_[input.index]);
    }
    const Register out = new_cell(dtype, stage);
    ins.out = out.index;
    program_.stages[stage].code.push_back(ins);
    return out;
  }

  Register new_cell(DType dtype, int stage) {
    cell_stage_.push_back(stage);
    program_.cells.push_back(0);
    return {Where::Cell, static_cast<int>(cell_stage_.size()) - 1, dtype};
  }

  template <class T>
  Register literal(T value) {
    const Register cell = new_cell(std::is_integral_v<T> ? DType::I64 : DType::F64, 0);
    program_.cells.back() = std::bit_cast<Word>(value);
    return cell;
  }

  const Graph& graph_;
  const std::vector<TypedNode> types_;
  Program program_;
  std::vector<std::optional<Register>> values_;  // by node; tiles are those of the current pass
  std::vector<int> stage_;                       // by node
  std::vector<int> uses_;                        // by node
  std::vector<int> cell_stage_;
  std::vector<std::pair<int, int>> element_sinks_;  // port, node
  std::vector<std::pair<Port, int>> scalar_sinks_;
  std::map<std::tuple<Where, int, DType>, Register> conversions_;
  std::vector<Step> steps_;
  int pass_ = 0;
};

}  // namespace

const Program& program_for(const Graph& graph, const Signature& signature, size_t entry) {
  const std::lock_guard lock(graph.mutex);
  std::unique_ptr<Program>& program = graph.programs[signature.key()];
  if (!program) {
    program =
        std::make_unique<Program>(Lowering(graph, infer_types(graph, signature, entry)).run());
  }
  return *program;
}

}  // namespace foreach
