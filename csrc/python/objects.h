// PyTorch's Python objects. Their header takes long to compile, so only objects.cpp includes it.
#pragma once

#include <ATen/core/ivalue.h>
#include <pybind11/pybind11.h>

namespace foreach {

namespace py = pybind11;

// The tensor in a Tensor or a Parameter, or null for anything else, other subclasses included.
c10::TensorImpl* exact_tensor(PyObject* object);

// The tensor in an instance of any subclass, or null.
c10::TensorImpl* any_tensor(PyObject* object);

bool has_torch_function(PyObject* object);

bool is_dtype(PyObject* object);

py::object to_python(at::TensorBase tensor);
py::object to_python(const c10::Scalar& number);

// The value that a schema would pass for an op's option, or nothing if it is of no option's type.
std::optional<c10::IValue> option_from(PyObject* object);

// Call it while handling an exception.
void set_python_error();

// Runs `body` on behalf of the interpreter.
PyObject* guarded(auto body) {
  try {
    return py::object(body()).release().ptr();
  } catch (...) {
    set_python_error();
    return nullptr;
  }
}

}  // namespace foreach
