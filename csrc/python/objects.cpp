// Conversions between PyTorch's Python objects and their C++ forms.
#include "python/objects.h"

#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>

namespace foreach {

namespace {

int64_t as_int64(PyObject* integer) {
  const int64_t value = PyLong_AsLongLong(integer);
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

}  // namespace

c10::TensorImpl* exact_tensor(PyObject* object) {
  return THPVariable_CheckExact(object) ? THPVariable_Unpack(object).unsafeGetTensorImpl()
                                        : nullptr;
}

c10::TensorImpl* any_tensor(PyObject* object) {
  const bool is_tensor =
      PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
  return is_tensor ? THPVariable_Unpack(object).unsafeGetTensorImpl() : nullptr;
}

bool has_torch_function(PyObject* object) {
  // Parameter's is the marker that a class has opted out.
  return !py::type::handle_of(object)
              .attr("__torch_function__")
              .is(py::handle(ParameterClass).attr("__torch_function__"));
}

bool is_dtype(PyObject* object) { return THPDtype_Check(object); }

py::object to_python(at::TensorBase tensor) {
  PyObject* object = THPVariable_Wrap(std::move(tensor));
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

py::object to_python(const c10::Scalar& number) { return py::cast(number); }

std::optional<c10::IValue> option_from(PyObject* object) {
  if (object == Py_None) return c10::IValue();
  if (PyBool_Check(object)) return object == Py_True;
  if (PyLong_Check(object)) return as_int64(object);
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (PyUnicode_Check(object)) return py::cast<std::string>(object);
  if (THPDtype_Check(object)) return reinterpret_cast<THPDtype*>(object)->scalar_type;
  if (THPMemoryFormat_Check(object))
    return reinterpret_cast<THPMemoryFormat*>(object)->memory_format;
  if (!PyTuple_Check(object) && !PyList_Check(object)) return std::nullopt;
  std::vector<int64_t> values;
  for (py::handle item : py::handle(object)) {
    if (!PyLong_Check(item.ptr())) return std::nullopt;
    values.push_back(as_int64(item.ptr()));
  }
  return values;
}

void set_python_error() {
  try {
    throw;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
  }
}

}  // namespace foreach
