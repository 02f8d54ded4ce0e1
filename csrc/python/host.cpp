// The engine's calls back into Python, which land in torch_foreach/_host.py.
#include "plan/host.h"

#include "python/entry.h"

namespace foreach {
namespace {

// The graph's text, the forms of its arguments, and their values.
py::tuple describe(const Call& call) {
  std::string forms;
  py::list values;
  for (const Argument& argument : call.arguments) {
    py::list items;
    for (c10::TensorImpl* tensor : argument.tensors) items.append(to_python(own(tensor)));
    for (const c10::Scalar& number : argument.numbers) items.append(to_python(number));
    const bool each =
        argument.form == Argument::Form::List || argument.form == Argument::Form::Numbers;
    values.append(each ? py::object(items) : py::object(items[0]));
    forms += static_cast<char>(argument.form);
  }
  return py::make_tuple(call.graph.text, forms, values);
}

Results results_from(const py::object& outputs) {
  Results results;
  for (py::handle output : outputs) {
    std::vector<at::TensorBase>& tensors = results.emplace_back();
    for (py::handle item : output) {
      c10::TensorImpl* tensor = any_tensor(item.ptr());
      TORCH_CHECK_TYPE(tensor, "PyTorch's op returned something other than a tensor");
      tensors.push_back(own(tensor));
    }
  }
  return results;
}

class PythonHost final : public Host {
 public:
  explicit PythonHost(py::handle module) : module_(module.inc_ref()) {}

  Handover hand_over(const Call& call, std::span<const HandedEntry> entries) override {
    const py::gil_scoped_acquire gil;
    py::list indices;
    for (const HandedEntry& handed : entries) indices.append(handed.entry);
    const std::shared_ptr<PyObject> pending(
        module_.attr("hand_over")(*describe(call), indices).release().ptr(), [](PyObject* object) {
          const py::gil_scoped_acquire gil;
          Py_DECREF(object);
        });
    return [pending](size_t first, size_t last) {
      const py::gil_scoped_acquire gil;
      return results_from(py::handle(pending.get())(first, last));
    };
  }

  Results delegate(const char* name, const Call& call) override {
    const py::gil_scoped_acquire gil;
    return results_from(module_.attr(name)(*describe(call)));
  }

  void unlocked(c10::function_ref<void()> work) override {
    if (!PyGILState_Check()) return work();
    const py::gil_scoped_release released;
    work();
  }

 private:
  py::handle module_;
};

}  // namespace

py::object set_host(PyArguments arguments) {
  TORCH_CHECK(arguments.size() == 1);
  Host::instance = new PythonHost(arguments[0]);
  return py::none();
}

}  // namespace foreach
