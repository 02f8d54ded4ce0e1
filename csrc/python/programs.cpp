// Programs as Python data, which torch_foreach/_core/program.py gives names to.
#include <pybind11/stl.h>

#include <bit>

#include "compiler/dtypes.h"
#include "ops/op.h"
#include "python/entry.h"

namespace foreach {
namespace {

py::tuple describe_value(const Value& value) {
  constexpr std::string_view kKinds[] = {"argument", "constant", "convert", "spread",
                                         "view",     "unpack",   "pack"};
  const py::object literal = value.kind == Value::Kind::Constant && is_floating(value.dtype)
                                 ? py::cast(std::bit_cast<double>(value.literal))
                                 : py::cast(static_cast<int64_t>(value.literal));
  return py::make_tuple(value.op ? value.op->name : kKinds[static_cast<int>(value.kind)],
                        value.inputs, dtype_name(value.dtype), static_cast<int>(value.level),
                        value.stage, literal);
}

}  // namespace

py::object handle_of(const Program* program) {
  return program ? py::cast(reinterpret_cast<uintptr_t>(program)) : py::none();
}

const Program& program_in(const Graph& graph, PyObject* handle) {
  const auto address = py::cast<uintptr_t>(handle);
  const std::lock_guard lock(graph.mutex);
  for (const auto& [signature, program] : graph.programs) {
    if (program && reinterpret_cast<uintptr_t>(program.get()) == address) return *program;
  }
  TORCH_CHECK(false, "the graph has no such program");
}

py::object describe_program(PyArguments arguments) {
  TORCH_CHECK(arguments.size() == 2);
  const Program& program = program_in(in_capsule<Graph>(arguments[0], kGraphCapsule), arguments[1]);
  py::list values, passes, sinks, types;
  for (const Value& value : program.values) values.append(describe_value(value));
  const auto add_sink = [&](int value, const Port& port) {
    const DType dtype = port.fresh ? program.result_types[port.index] : port.dtype;
    sinks.append(py::make_tuple(value, dtype_name(dtype), port.fresh, port.index));
  };
  for (const Program::Pass& pass : program.passes) {
    passes.append(pass.values);
    for (const auto [value, port] : pass.stores) add_sink(value, program.ports[port]);
  }
  for (const auto& [port, value] : program.scalar_outputs) add_sink(value, port);
  for (DType dtype : program.node_types) types.append(dtype_name(dtype));
  return py::make_tuple(values, program.scalars, passes, sinks, types);
}

}  // namespace foreach
