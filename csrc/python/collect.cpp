// An optimiser's loop over its parameters. It keeps no cache, so nothing can go stale.
#include <ATen/core/Tensor.h>

#include "python/entry.h"

namespace foreach {
namespace {

// Looking a tensor up calls its __hash__, which is Python. But the state is nearly always in the
// order of the parameters, so try the next item first.
class StateCursor {
 public:
  explicit StateCursor(PyObject* state) : state_(state) {}

  PyObject* next_if(PyObject* parameter) {
    Py_ssize_t position = position_;
    PyObject *key, *value;
    if (!PyDict_Next(state_, &position, &key, &value) || key != parameter) return nullptr;
    position_ = position;
    return value;
  }

  PyObject* find(PyObject* parameter) const { return PyDict_GetItem(state_, parameter); }

 private:
  PyObject* state_;
  Py_ssize_t position_ = 0;
};

py::object collect_group(StateCursor& cursor, const py::tuple& parameters, const py::tuple& keys) {
  std::vector<py::list> lists(3 + keys.size());
  bool complete = true;
  for (size_t i = 0; i < parameters.size(); ++i) {
    PyObject* parameter = PyTuple_GET_ITEM(parameters.ptr(), i);
    const c10::TensorImpl* tensor = any_tensor(parameter);
    TORCH_CHECK_TYPE(tensor, "an optimiser's parameters must be tensors");
    PyObject* state = cursor.next_if(parameter);
    const at::Tensor& gradient = tensor->grad();
    if (!gradient.defined()) continue;
    complete = complete && gradient.layout() == c10::kStrided && !gradient.is_complex();
    if (!state) state = cursor.find(parameter);
    complete = complete && state && PyDict_Check(state);
    for (size_t k = 0; complete && k < keys.size(); ++k) {
      PyObject* value = PyDict_GetItem(state, PyTuple_GET_ITEM(keys.ptr(), k));
      complete = value && (exact_tensor(value) || any_tensor(value));
      if (complete) lists[3 + k].append(py::handle(value));
    }
    lists[0].append(i);
    lists[1].append(py::handle(parameter));
    lists[2].append(to_python(gradient));
  }
  if (!complete) return py::none();
  py::tuple all(lists.size());
  for (size_t k = 0; k < lists.size(); ++k) all[k] = lists[k];
  return std::move(all);
}

}  // namespace

// For each (parameters, keys), lists over the parameters that have a gradient: their indices, the
// parameters, the gradients, and the state under each key. None if some of that state is
// missing, or a gradient is sparse or complex.
py::object collect(PyArguments arguments) {
  TORCH_CHECK_TYPE(arguments.size() == 2 && PyDict_Check(arguments[0]), "the state must be a dict");
  StateCursor cursor(arguments[0]);
  py::list groups;
  for (py::handle group : py::handle(arguments[1])) {
    const auto pair = py::cast<py::tuple>(group);
    groups.append(collect_group(cursor, py::tuple(pair[0]), py::tuple(pair[1])));
  }
  return std::move(groups);
}

}  // namespace foreach
