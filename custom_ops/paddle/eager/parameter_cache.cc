#include "paddle/eager/parameter_cache.h"

namespace paddle_moe {

bool AttributeSnapshot::is_dead() const {
  if (!reference_) return true;
  if (reference_.ptr() == parameter_) return Py_REFCNT(parameter_) == 1;
  return has_died(reference_.ptr());
}

bool AttributeSnapshot::compare_and_copy(PyObject* dict) {
  static PyObject* main_grad_key = PyUnicode_InternFromString("main_grad");
  bool changed = !reference_ || (reference_.ptr() != parameter_ && is_dead());
  if (changed) {
    const bool weak = Py_TYPE(parameter_)->tp_weaklistoffset != 0 && !PyWeakref_Check(parameter_);
    reference_ =
        weak ? py::object(py::weakref(parameter_)) : py::reinterpret_borrow<py::object>(parameter_);
  }
  main_grad_ = nullptr;
  size_t count = 0;
  PyObject *key, *value;
  for (Py_ssize_t cursor = 0; dict && PyDict_Next(dict, &cursor, &key, &value);) {
    if (key == main_grad_key) {
      main_grad_ = value;
      continue;
    }
    for (PyObject* object : {key, value}) {
      if (count == keys_and_values_.size()) keys_and_values_.emplace_back();
      py::object& kept = keys_and_values_[count++];
      if (kept.ptr() == object) continue;
      kept = py::reinterpret_borrow<py::object>(object);
      changed = true;
    }
  }
  changed |= count != keys_and_values_.size();
  keys_and_values_.resize(count);
  version_ = version_of(dict);
  return changed;
}

Pair unpack_pair(PyObject* item) {
  if ((!PyTuple_Check(item) && !PyList_Check(item)) || PySequence_Fast_GET_SIZE(item) != 2) {
    throw WrongType(
        std::string("params_grads must hold (parameter, gradient) pairs, but holds a ") +
        Py_TYPE(item)->tp_name + " that is not one.");
  }
  PyObject *parameter = PySequence_Fast_GET_ITEM(item, 0),
           *gradient = PySequence_Fast_GET_ITEM(item, 1);
  const paddle::Tensor* tensor = as_tensor(gradient);
  if (!tensor && gradient != Py_None)
    require_tensor(gradient, "The gradient of " + name_of_parameter(parameter));
  return {parameter, tensor};
}

const paddle::Tensor* find_gradient(const AttributeSnapshot& attributes) {
  PyObject* parameter = attributes.parameter();
  const paddle::Tensor* tensor = as_tensor(parameter);
  if (!tensor) require_tensor(parameter, "Each parameter");
  if (stops_gradient(parameter)) return nullptr;
  if (!attributes.main_grad() || attributes.main_grad() == Py_None) return gradient_of(*tensor);
  const paddle::Tensor* main_grad = as_tensor(attributes.main_grad());
  if (!main_grad)
    require_tensor(attributes.main_grad(), "main_grad of " + name_of_parameter(parameter));
  return main_grad;
}

}  // namespace paddle_moe
