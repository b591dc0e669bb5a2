#include "paddle/compat/python.h"

#include "paddle/utils/pybind.h"

// Exported by Paddle 2.6 to 3.3, though its wheels lack the header. The public way to a gradient
// makes a Python object, which costs more than all the rest of a step's work on that tensor.
namespace egr {
class EagerUtils {
 public:
  static paddle::Tensor* mutable_grad(const paddle::Tensor& target);
};
}  // namespace egr

namespace paddle_moe {

static PyTypeObject* tensor_type = nullptr;

void find_tensor_type() {
  py::object type = py::module_::import("paddle").attr("Tensor");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

const paddle::Tensor* as_tensor(PyObject* object) {
  if (!PyObject_TypeCheck(object, tensor_type)) return nullptr;
  return &reinterpret_cast<paddle::pybind::TensorObject*>(object)->tensor;
}

const paddle::Tensor& require_tensor(py::handle object, const std::string& name) {
  if (const paddle::Tensor* tensor = as_tensor(object.ptr())) return *tensor;
  throw WrongType(name + " must be a paddle.Tensor, not " + Py_TYPE(object.ptr())->tp_name + ".");
}

py::object to_python(const paddle::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor, false));
}

std::string name_of_parameter(PyObject* parameter) {
  const py::object own = py::getattr(parameter, "name", py::str("?"));
  return "parameter '" + std::string(py::str(py::getattr(parameter, "name_in_model", own))) + "'";
}

Flag flag_of(py::handle flag, int device) {
  const paddle::Tensor* tensor = as_tensor(flag.ptr());
  return tensor ? flag_of(*tensor, device) : Flag{flag.ptr() == Py_True};
}

bool stops_gradient(PyObject* parameter) {
  static PyObject* name = PyUnicode_InternFromString("stop_gradient");
  const auto flag = py::reinterpret_steal<py::object>(PyObject_GenericGetAttr(parameter, name));
  if (!flag) throw py::error_already_set();
  return flag.ptr() == Py_True;
}

void keep_adding_to_gradient(PyObject* parameter) {
  static const PyCFunction unset = [] {
    const py::object method =
        py::handle(reinterpret_cast<PyObject*>(tensor_type)).attr("_unset_fake_empty");
    return reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method->ml_meth;
  }();
  using Method = PyObject* (*)(PyObject*, PyObject*, PyObject*);
  const auto call = reinterpret_cast<Method>(reinterpret_cast<void (*)()>(unset));
  if (!py::reinterpret_steal<py::object>(call(parameter, nullptr, nullptr)))
    throw py::error_already_set();
}

const paddle::Tensor* gradient_of(const paddle::Tensor& parameter) {
  const paddle::Tensor* gradient = egr::EagerUtils::mutable_grad(parameter);
  if (!gradient || !gradient->impl()) return nullptr;
  // Ranks must agree that a distributed gradient exists, even where their shard of it is empty.
  return gradient->impl()->initialized() || gradient->is_dist_tensor() ? gradient : nullptr;
}

}  // namespace paddle_moe
