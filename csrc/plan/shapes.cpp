// The general shape rules. The planner skips them when an entry's tensors all have one shape.
#include "plan/shapes.h"

#include <ATen/ExpandUtils.h>

#include <bit>

#include "core/errors.h"
#include "plan/tensors.h"

namespace foreach {
namespace {

using Role = Graph::Parameter::Role;

class ShapeRules {
 public:
  ShapeRules(const Call& call, size_t entry)
      : call_(call), graph_(call.graph), entry_(entry), packed_(call.packed(entry)) {}

  EntryShape run(ArgumentSet lone) && {
    for (const auto [node, argument] : graph_.sinks) {
      const ArgumentSet sources = lists_in(graph_.nodes[node].shape);
      const bool writes_lone = argument >= 0 && (lone & only(argument));
      if (lone && !(sources & ~lone) && (argument < 0 || writes_lone)) continue;
      if (writes_lone) result_.reason = "a lone element is written in a sweep";
      if (argument < 0) {
        if (sources) sweep(broadcast(sources));
      } else if (packed_ & only(argument)) {
        fit_in_place(sources, 0);
      } else if (graph_.parameters[argument].role == Role::Out) {
        fit_out(broadcast(sources), argument);
      } else if (graph_.parameters[argument].role == Role::List) {
        fit_in_place(sources, argument);
      }
    }
    for (const Node& node : graph_.nodes) {
      if (!node.live || !node.reduces()) continue;
      const ArgumentSet first = lists_in(graph_.nodes[node.inputs[0]].shape);
      const ArgumentSet last = lists_in(graph_.nodes[node.inputs[node.op->operands - 1]].shape);
      if (first && last && broadcast(first) != broadcast(last)) {
        fail(graph_.name, describe(std::countr_zero(last)), ", which is not that of ",
             call_.label(std::countr_zero(first), entry_), ", ", shape_text(broadcast(first)));
      }
      if (first) sweep(broadcast(first));
    }
    for (int a : graph_.used) {
      if (packed_ & only(a)) fit_blocks(a);
    }
    return std::move(result_);
  }

 private:
  ArgumentSet lists_in(ArgumentSet arguments) const {
    for (int a : graph_.used) {
      if (call_.arguments[a].form != Argument::Form::List) arguments &= ~only(a);
    }
    return arguments & ~packed_;
  }

  c10::IntArrayRef sizes(int argument) const {
    return call_.arguments[argument].tensors[entry_]->sizes();
  }

  std::string describe(int argument) const {
    return c10::str(call_.label(argument, entry_), " has shape ", shape_text(sizes(argument)));
  }

  c10::DimVector broadcast(ArgumentSet arguments) const {
    c10::DimVector shape;
    for (int a : graph_.used) {
      if (!(arguments & only(a))) continue;
      if (!at::are_expandable(shape, sizes(a))) {
        fail(graph_.name, describe(a), ", which does not broadcast with ",
             call_.label(std::countr_zero(arguments), entry_), "'s ", shape_text(shape));
      }
      shape = at::infer_size_dimvector(shape, sizes(a));
    }
    return shape;
  }

  void fit_in_place(ArgumentSet sources, int target) {
    for (int a : graph_.used) {
      if ((sources & only(a)) && !at::is_expandable_to(sizes(a), sizes(target))) {
        fail(graph_.name, describe(a), ", which does not broadcast to ",
             call_.label(target, entry_), "'s ", shape_text(sizes(target)));
      }
    }
    sweep(c10::DimVector(sizes(target)));
  }

  void fit_blocks(int argument) {
    const int64_t elements = c10::multiply_integers(result_.sizes);
    if (!result_.reason && !holds_blocks(*call_.arguments[argument].tensors[entry_], elements)) {
      fail(graph_.name, describe(argument), ", but as 8-bit state for ", elements,
           " elements it must be ", packed_size(elements), " contiguous bytes");
    }
  }

  void fit_out(const c10::DimVector& shape, int target) {
    if (sizes(target) != c10::IntArrayRef(shape)) {
      if (call_.arguments[target].tensors[entry_]->numel() != 0) {
        fail(graph_.name, describe(target), ", but the result has ", shape_text(shape));
      }
      result_.reason = "an empty out tensor is resized";
    }
    sweep(shape);
  }

  void sweep(const c10::DimVector& shape) {
    if (std::exchange(seen_, true) && shape != result_.sizes) {
      result_.reason = "its results and reductions differ in shape";
    }
    result_.sizes = shape;
  }

  const Call& call_;
  const Graph& graph_;
  size_t entry_;
  ArgumentSet packed_;
  EntryShape result_;
  bool seen_ = false;
};

}  // namespace

EntryShape entry_shape(const Call& call, size_t entry, ArgumentSet lone) {
  return ShapeRules(call, entry).run(lone);
}

uint64_t reduced_dims(const Call& call, size_t entry, int64_t rank) {
  const Graph& graph = call.graph;
  if (rank > 64) fail(graph.name, call.label(0, entry), " has more than 64 dimensions");
  if (graph.dims->empty()) return ~uint64_t{0};
  const int64_t bound = std::max<int64_t>(rank, 1);
  uint64_t reduced = 0;
  for (int64_t dim : *graph.dims) {
    if (dim < -bound || dim >= bound) {
      fail<c10::IndexError>(graph.name, "dim ", dim, " is out of range for ", call.label(0, entry),
                            ", which has ", rank, " dimensions");
    }
    const uint64_t bit = uint64_t{1} << (dim < 0 ? dim + bound : dim);
    if (reduced & bit)
      fail(graph.name, "dim names a dimension of ", call.label(0, entry), " twice");
    reduced |= bit;
  }
  return reduced;
}

void check_empty_reduction(const Call& call, size_t entry) {
  const Graph& graph = call.graph;
  for (const Node& node : graph.nodes) {
    if (!node.live || !node.reduces()) continue;
    bool refused = node.op->has(kNeedsElements);
    if (node.op->has(kPower) && graph.gather != Graph::Gather::Total) {
      const Node& ord = graph.nodes[node.inputs[1]];
      const bool given = ord.argument >= 0 && call.arguments[ord.argument].holds_numbers();
      const double p = (given ? call.arguments[ord.argument].number(entry) : ord.number).toDouble();
      refused = p < 0 || std::isinf(p);
    }
    if (!refused) continue;
    const std::string why = c10::str(call.label(graph.used[0], entry), " gives ", node.op->name,
                                     " no elements, and it has no identity");
    const bool by_dim = graph.dims && !graph.dims->empty() && !node.op->has(kPower);
    if (by_dim || node.op->typing == Typing::Index) fail<c10::IndexError>(graph.name, why);
    fail(graph.name, why);
  }
}

}  // namespace foreach
