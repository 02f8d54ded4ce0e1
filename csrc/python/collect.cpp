// The loops of an optimiser and an EMA over a model, which read it afresh in every step.
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>

#include "plan/planner.h"
#include "python/entry.h"

namespace foreach {
namespace {

py::object borrow(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

PyObject* parameters_of(PyObject* group) {
  static PyObject* const key = PyUnicode_InternFromString("params");
  PyObject* const parameters = PyDict_Check(group) ? PyDict_GetItem(group, key) : nullptr;
  TORCH_CHECK_TYPE(parameters, "a parameter group must be a dict with params");
  return parameters;
}

// A tensor equals only itself.
bool are_equal(PyObject* a, PyObject* b) {
  return a == b ||
         (Py_TYPE(a) == Py_TYPE(b) && !any_tensor(a) && PyObject_RichCompareBool(a, b, Py_EQ) == 1);
}

// All that the choice of a step's graph can depend on in an option. A value of no such kind is a
// selector, which stands for itself.
enum OptionKind : long { kSelector, kAbsent, kZero, kNumber, kTensor, kUnusual, kNumbers };

long kind_of(PyObject* value) {
  if (!value) return kAbsent;
  if (PyFloat_Check(value)) return PyFloat_AS_DOUBLE(value) == 0 ? kZero : kNumber;
  if (value == Py_None || PyBool_Check(value) || PyUnicode_Check(value)) return kSelector;
  if (PyLong_Check(value)) return PyObject_IsTrue(value) ? kNumber : kZero;
  if (PyTuple_Check(value) || PyList_Check(value)) {
    const PyArguments items = items_of(value);
    const auto is_scalar = [](PyObject* x) { return kind_of(x) >= kZero && kind_of(x) < kTensor; };
    return std::ranges::all_of(items, is_scalar) ? kNumbers + std::ssize(items) : kUnusual;
  }
  if (const c10::TensorImpl* tensor = any_tensor(value)) return tensor->dim() ? kUnusual : kTensor;
  return is_dtype(value) ? kSelector : kUnusual;
}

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

  // Ctrl-C may arrive in that __hash__, and PyDict_GetItem would swallow it.
  PyObject* find(PyObject* parameter) const {
    PyObject* value = PyDict_GetItemWithError(state_, parameter);
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    return value;
  }

 private:
  PyObject* state_;
  Py_ssize_t position_ = 0;
};

// A group is stepped in parts, by its parameters' dtypes; PARTS in optim/_formats.py lists them.
int part_of(const c10::TensorImpl& parameter) {
  if (parameter.dtype().itemsize() >= 4) return 0;
  return parameter.dtype() == c10::kBFloat16 ? 1 : parameter.dtype() == c10::kHalf ? 2 : 3;
}

unsigned parts_in(PyObject* group) {
  unsigned parts = 0;
  for (PyObject* parameter : items_of(parameters_of(group))) {
    const c10::TensorImpl* const exact = exact_tensor(parameter);
    const c10::TensorImpl* const tensor = exact ? exact : any_tensor(parameter);
    TORCH_CHECK_TYPE(tensor, "an optimiser's parameters must be tensors");
    parts |= 1u << part_of(*tensor);
  }
  return parts;
}

// Whether the count of 8-bit state has been marked with this shape; see optim/_mending.py.
bool was_packed_for(PyObject* count, c10::IntArrayRef shape) {
  static PyObject* const name = PyUnicode_InternFromString("packed_shape");
  const auto mark = py::reinterpret_steal<py::object>(PyObject_GetAttr(count, name));
  if (!mark) return PyErr_Clear(), false;
  return std::ranges::equal(items_of(mark.ptr()), shape, {}, PyLong_AsLongLong);
}

// The entries of all the groups that one Reading of optim/_reading.py fits.
class Collection {
 public:
  explicit Collection(PyObject* own)
      : reading(own), fields_(items_of(own)), keys_(items_of(fields_[kState])) {}

  static bool fits(PyObject* reading, PyObject* group, int part) {
    if (PyLong_AsLong(items_of(reading)[kPart]) != part) return false;
    return std::ranges::all_of(items_of(items_of(reading)[kConditions]), [&](PyObject* condition) {
      const PyArguments parts = items_of(condition);  // the key, its kind, and a value
      PyObject* const value = PyDict_GetItem(group, parts[0]);
      if (value == parts[2] && !PyList_Check(value)) return true;
      const long kind = kind_of(value);
      return kind == PyLong_AsLong(parts[1]) && (kind != kSelector || are_equal(value, parts[2]));
    });
  }

  // Takes the parameters of this part. Returns false if some state is missing or out of date, or a
  // gradient sparse or complex.
  bool add(PyObject* group, StateCursor& cursor, int64_t& position, int part) {
    const size_t low_size = PyLong_AsSize_t(fields_[kLowSize]);
    const bool packs = fields_[kPacks] == Py_True;
    const size_t before = gradients_.size();
    // Its size is read each time, as another thread may edit it while a parameter is hashed.
    const py::object parameters = borrow(parameters_of(group));
    for (size_t i = 0; i < items_of(parameters.ptr()).size(); ++i, ++position) {
      py::object parameter = borrow(items_of(parameters.ptr())[i]);
      const c10::TensorImpl* tensor = tensor_of(parameter.ptr());
      TORCH_CHECK_TYPE(tensor, "an optimiser's parameters must be tensors");
      PyObject* state = cursor.next_if(parameter.ptr());
      if (part != part_of(*tensor)) continue;
      if (!state && !keys_.empty() && tensor->grad().defined())
        state = cursor.find(parameter.ptr());
      const at::Tensor& gradient = tensor->grad();
      if (!gradient.defined()) continue;
      if (gradient.layout() != c10::kStrided || gradient.is_complex()) return false;
      if (!keys_.empty() && !(state && PyDict_Check(state))) return false;
      objects_.push_back(std::move(parameter));
      for (PyObject* key : keys_) {
        PyObject* const value = PyDict_GetItem(state, key);
        if (!value || !tensor_of(value)) return false;
        objects_.push_back(borrow(value));
      }
      if (low_size) {
        const c10::TensorImpl& low = *tensor_in(objects_.back().ptr());
        if (low.itemsize() != low_size || low.dim() != tensor->dim()) return false;
      }
      if (packs && !was_packed_for(objects_.end()[low_size ? -2 : -1].ptr(), tensor->sizes()))
        return false;
      gradients_.push_back(gradient);
      positions_.push_back(position);
    }
    if (gradients_.size() > before) groups_.emplace_back(borrow(group), gradients_.size() - before);
    return true;
  }

  bool is_empty() const { return gradients_.empty(); }

  // The lists and the keywords for the step's fused function.
  py::tuple to_python() const {
    const auto column = [&](PyObject* index) -> py::object {
      if (index == Py_None) return py::none();
      const size_t at = PyLong_AsSize_t(index);
      return each(
          [&](size_t e) { return at == 1 ? foreach::to_python(gradients_[e]) : object(at, e); });
    };
    py::list lists;
    for (PyObject* index : items_of(fields_[kLists])) lists.append(column(index));
    py::dict options;
    for (PyObject* keyword : items_of(fields_[kKeywords])) {
      const PyArguments parts = items_of(keyword);
      switch (PyLong_AsLong(parts[1])) {
        case kConstant: options[parts[0]] = borrow(parts[2]); break;
        case kColumn: options[parts[0]] = column(parts[2]); break;
        case kOption: options[parts[0]] = option(parts[2], parts[3]); break;
        default: options[parts[0]] = each([&](size_t e) { return py::int_(positions_[e]); });
      }
    }
    return py::make_tuple(py::tuple(lists), options);
  }

  // Returns false if something needs Python.
  bool add_call(std::vector<Call>& calls) const {
    if (fields_[kGraph] == Py_None || has_subclass_) return false;
    Call& call = calls.emplace_back(Call{in_capsule<Graph>(fields_[kGraph], kGraphCapsule)});
    call.arguments.reserve(call.graph.parameters.size());
    const auto add_column = [&](PyObject* index) {
      Argument& argument = call.arguments.emplace_back();
      argument.form = Argument::Form::List;
      argument.tensors.reserve(gradients_.size());
      for (size_t at = PyLong_AsSize_t(index), e = 0; e < gradients_.size(); ++e) {
        argument.tensors.push_back(at == 1 ? gradients_[e].unsafeGetTensorImpl()
                                           : exact_tensor(object(at, e).ptr()));
      }
    };
    for (PyObject* index : items_of(fields_[kLists])) {
      if (index != Py_None) add_column(index);
    }
    for (PyObject* keyword : items_of(fields_[kKeywords])) {
      const PyArguments parts = items_of(keyword);
      const long source = PyLong_AsLong(parts[1]);
      if (source == kEntries) {
        Argument& places = call.arguments.emplace_back();
        places.form = Argument::Form::Numbers;
        places.numbers.assign(positions_.begin(), positions_.end());
        continue;
      }
      if (source == kColumn) add_column(parts[2]);
      if (source == kColumn || (source == kConstant && kind_of(parts[2]) == kSelector)) continue;
      const py::object value = source == kOption ? option(parts[2], parts[3]) : borrow(parts[2]);
      Argument& argument = call.arguments.emplace_back();
      PyObject* const one[] = {value.ptr()};
      if (PyTuple_Check(one[0])) argument.form = Argument::Form::Numbers;
      for (PyObject* number : PyTuple_Check(one[0]) ? items_of(one[0]) : PyArguments(one)) {
        if (!add_number(number, argument)) return false;
      }
    }
    check_arguments(call);
    return true;
  }

  PyObject* reading;

 private:
  enum Field { kConditions, kState, kLists, kKeywords, kGraph, kPart, kLowSize, kPacks };
  enum Source { kConstant, kColumn, kOption, kEntries };

  c10::TensorImpl* tensor_of(PyObject* object) {
    c10::TensorImpl* const exact = exact_tensor(object);
    has_subclass_ |= !exact;
    return exact ? exact : any_tensor(object);
  }

  // Of any column but that of the gradients.
  const py::object& object(size_t column, size_t entry) const {
    return objects_[entry * (1 + keys_.size()) + column - (column > 0)];
  }

  py::object each(auto make) const {
    const py::tuple items(gradients_.size());
    for (size_t e = 0; e < gradients_.size(); ++e)
      PyTuple_SET_ITEM(items.ptr(), e, py::object(make(e)).release().ptr());
    return items;
  }

  // One value if the groups agree, and else a tuple with one for each entry.
  py::object option(PyObject* key, PyObject* index) const {
    const auto read = [&](size_t group) {
      PyObject* const value = PyDict_GetItem(groups_[group].first.ptr(), key);
      TORCH_CHECK(value, "a parameter group changed during the step");
      return index == Py_None ? value : PySequence_Fast_GET_ITEM(value, PyLong_AsSize_t(index));
    };
    PyObject* value = read(0);
    size_t group = 1, left = groups_[0].second;
    while (group < groups_.size() && are_equal(read(group), value)) ++group;
    if (std::exchange(group, 0) == groups_.size()) return borrow(value);
    return each([&](size_t) {
      if (left == 0) value = read(++group), left = groups_[group].second;
      return --left, borrow(value);
    });
  }

  PyArguments fields_, keys_;
  c10::SmallVector<py::object, 128> objects_;  // for each entry, the parameter and then its state
  c10::SmallVector<at::Tensor, 32> gradients_;
  c10::SmallVector<int64_t, 32> positions_;                    // among all the parameters
  c10::SmallVector<std::pair<py::object, size_t>, 4> groups_;  // with their counts of entries
  bool has_subclass_ = false;
};

using Collections = c10::SmallVector<Collection, 2>;

// Returns null when all went well, and else what `collect` gives in place of batches.
py::object collect_into(Collections& collections, PyArguments arguments) {
  TORCH_CHECK_TYPE(arguments.size() == 3 && PyDict_Check(arguments[0]), "the state must be a dict");
  StateCursor cursor(arguments[0]);
  int64_t position = 0;
  for (size_t g = 0; g < items_of(arguments[1]).size(); ++g) {
    PyObject* const group = items_of(arguments[1])[g];
    TORCH_CHECK_TYPE(PyDict_Check(group), "a parameter group must be a dict");
    const StateCursor first_cursor = cursor;
    const int64_t first_position = position;
    for (unsigned parts = parts_in(group); parts; parts &= parts - 1) {
      const int part = std::countr_zero(parts);
      const auto fits = [&](PyObject* reading) { return Collection::fits(reading, group, part); };
      Collection* own = std::ranges::find_if(collections, fits, &Collection::reading);
      if (own == collections.end()) {
        const PyArguments readings = items_of(arguments[2]);
        const auto reading = std::ranges::find_if(readings, fits);
        if (reading == readings.end()) return py::make_tuple(borrow(group), part);
        own = &collections.emplace_back(*reading);
      }
      cursor = first_cursor, position = first_position;
      if (!own->add(group, cursor, position, part)) return py::none();
    }
  }
  return {};
}

}  // namespace

py::object option_kind(PyArguments arguments) {
  return py::int_(kind_of(arguments.empty() ? nullptr : arguments[0]));
}

py::object collect(PyArguments arguments) {
  Collections collections;
  if (py::object instead = collect_into(collections, arguments)) return instead;
  py::list batches;
  for (const Collection& collection : collections) {
    if (!collection.is_empty()) batches.append(collection.to_python());
  }
  return std::move(batches);
}

py::object step(PyArguments arguments) {
  Collections collections;
  const bool is_usual = arguments.size() == 3 && arguments[2] != Py_None && !is_observed() &&
                        !collect_into(collections, arguments) && !collections.empty();
  if (!is_usual) return py::bool_(false);
  // Every call is checked before any runs.
  std::vector<Call> calls;
  for (const Collection& collection : collections) {
    if (!collection.is_empty() && !collection.add_call(calls)) return py::bool_(false);
  }
  const c10::NoGradGuard no_grad;
  for (size_t c = 1; c < calls.size(); ++c) plan_call(calls[c]);
  for (const Call& call : calls) run_call(call);
  return py::bool_(true);
}

py::object drop_gradients(PyArguments arguments) {
  TORCH_CHECK(arguments.size() == 1);
  // They are freed last, as that can run Python.
  c10::SmallVector<at::Tensor, 64> dropped;
  for (PyObject* group : items_of(arguments[0])) {
    for (PyObject* parameter : items_of(parameters_of(group))) {
      c10::TensorImpl* tensor = exact_tensor(parameter);
      if (!tensor) return py::bool_(false);
      if (tensor->grad().defined()) dropped.push_back(std::exchange(tensor->mutable_grad(), {}));
    }
  }
  return py::bool_(true);
}

py::object hold(PyArguments arguments) {
  TORCH_CHECK(arguments.size() == 2);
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
  TORCH_CHECK(arguments.size() == 2);
  const auto fits = [](PyObject* first, PyObject* second) {
    const c10::TensorImpl *average = tensor_in(first), *value = tensor_in(second);
    const c10::ScalarType own = average->dtype().toScalarType(), of = value->dtype().toScalarType();
    const bool is_narrow = c10::isFloatingType(of) && value->itemsize() < 4;
    return (own == (is_narrow ? c10::kFloat : of) || own == c10::kDouble) &&
           average->sizes() == value->sizes() && average->device() == value->device();
  };
  return py::bool_(std::ranges::equal(items_of(arguments[0]), items_of(arguments[1]), fits));
}

}  // namespace foreach
