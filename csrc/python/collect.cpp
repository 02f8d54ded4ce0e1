// The loops of an optimiser and an EMA over a model, which read it afresh in every step.
#include <ATen/core/Tensor.h>

#include "python/entry.h"

namespace foreach {
namespace {

// Looking a tensor up calls its __hash__, which is Python. But the state is nearly always in the
// order of the parameters, so try the next item first.
class StateCursor {
 public:
  StateCursor(PyObject* state, Py_ssize_t position) : state_(state), position_(position) {}

  Py_ssize_t position() const { return position_; }

  PyObject* next_if(PyObject* parameter) {
    Py_ssize_t position = position_;
    PyObject *key, *value;
    if (!PyDict_Next(state_, &position, &key, &value) || key != parameter) return nullptr;
    position_ = position;
    return value;
  }

  // Ctrl-C may arrive in that __hash__, and PyDict_GetItem would swallow it.
  PyObject* find(PyObject* parameter) const {
    PyObject* value = PyDict_GetItemWithError(state_, parameter);
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    return value;
  }

 private:
  PyObject* state_;
  Py_ssize_t position_;
};

// A tuple that is filled as a list would be. The engine takes a tuple without copying it.
class Column {
 public:
  explicit Column(size_t capacity) : items_(capacity) {}

  void add(size_t at, py::object item) { PyTuple_SET_ITEM(items_.ptr(), at, item.release().ptr()); }

  py::object first(size_t count) && {
    if (count == items_.size()) return std::move(items_);
    return items_[py::slice(0, count, 1)];
  }

 private:
  py::tuple items_;
};

py::object collect_group(StateCursor& cursor, const py::tuple& parameters, const py::tuple& keys) {
  const size_t size = parameters.size(), key_count = keys.size();
  c10::SmallVector<Column, 8> columns;
  for (size_t k = 0; k < 2 + key_count; ++k) columns.emplace_back(size);
  size_t count = 0;
  bool complete = true;
  for (size_t i = 0; i < size; ++i) {
    PyObject* parameter = PyTuple_GET_ITEM(parameters.ptr(), i);
    const c10::TensorImpl* tensor = exact_tensor(parameter);
    if (!tensor) tensor = any_tensor(parameter);
    TORCH_CHECK_TYPE(tensor, "an optimiser's parameters must be tensors");
    PyObject* state = cursor.next_if(parameter);
    const at::Tensor& gradient = tensor->grad();
    if (!gradient.defined()) continue;
    complete = complete && gradient.layout() == c10::kStrided && !gradient.is_complex();
    if (!state && key_count) state = cursor.find(parameter);
    complete = complete && (!key_count || (state && PyDict_Check(state)));
    for (size_t k = 0; complete && k < key_count; ++k) {
      PyObject* value = PyDict_GetItem(state, PyTuple_GET_ITEM(keys.ptr(), k));
      complete = value && (exact_tensor(value) || any_tensor(value));
      if (complete) columns[2 + k].add(count, py::reinterpret_borrow<py::object>(value));
    }
    columns[0].add(count, py::reinterpret_borrow<py::object>(parameter));
    columns[1].add(count++, to_python(gradient));
  }
  if (!complete) return py::none();
  py::dict state;
  for (size_t k = 0; k < key_count; ++k) state[keys[k]] = std::move(columns[2 + k]).first(count);
  return py::make_tuple(std::move(columns[0]).first(count), std::move(columns[1]).first(count),
                        state);
}

PyArguments items_of(PyObject* list) {
  return PyArguments(PySequence_Fast_ITEMS(list), PyList_GET_SIZE(list));
}

}  // namespace

py::object collect(PyArguments arguments) {
  TORCH_CHECK_TYPE(arguments.size() == 4 && PyDict_Check(arguments[0]), "the state must be a dict");
  StateCursor cursor(arguments[0], py::cast<Py_ssize_t>(arguments[1]));
  const auto as_tuple = [](PyObject* items) {
    return py::tuple(py::reinterpret_borrow<py::object>(items));
  };
  const py::object lists = collect_group(cursor, as_tuple(arguments[2]), as_tuple(arguments[3]));
  return py::make_tuple(lists, cursor.position());
}

py::object hold(PyArguments arguments) {
  TORCH_CHECK(arguments.size() == 2 && PyList_Check(arguments[0]) && PyList_Check(arguments[1]));
  const PyArguments contents = items_of(arguments[1]);
  size_t count = 0;
  for (PyObject* table : items_of(arguments[0])) {
    if (!PyDict_Check(table)) return py::bool_(false);
    PyObject* value;
    for (Py_ssize_t position = 0; PyDict_Next(table, &position, nullptr, &value); ++count) {
      if (count == contents.size() || value != contents[count]) return py::bool_(false);
    }
  }
  return py::bool_(count == contents.size());
}

py::object can_hold(PyArguments arguments) {
  TORCH_CHECK(arguments.size() == 2 && PyList_Check(arguments[0]) && PyList_Check(arguments[1]));
  const auto fits = [](PyObject* first, PyObject* second) {
    const c10::TensorImpl *average = any_tensor(first), *value = any_tensor(second);
    const c10::ScalarType own = average->dtype().toScalarType(), of = value->dtype().toScalarType();
    const bool is_narrow = c10::isFloatingType(of) && value->itemsize() < 4;
    return (own == (is_narrow ? c10::kFloat : of) || own == c10::kDouble) &&
           average->sizes() == value->sizes() && average->device() == value->device();
  };
  return py::bool_(std::ranges::equal(items_of(arguments[0]), items_of(arguments[1]), fits));
}

}  // namespace foreach
