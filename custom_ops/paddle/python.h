// Reads Python's tensors and parameters without copying them or running Python code.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "paddle/tensors.h"

namespace paddle_moe {

namespace py = pybind11;

void find_tensor_type();                            // once, before any of the following
const paddle::Tensor* as_tensor(PyObject* object);  // null if it is something else
const paddle::Tensor& require_tensor(py::handle object, const std::string& name);
py::object to_python(const paddle::Tensor& tensor);
std::string name_of_parameter(PyObject* parameter);  // as in: parameter 'linear_0.w_0'

// The gradient that backward has left on a trainable parameter, or null.
bool stops_gradient(PyObject* parameter);
const paddle::Tensor* gradient_of(const paddle::Tensor& parameter);

PyObject* attributes_of(PyObject* object);  // its __dict__, borrowed, or null

// A number that no other dict has, and that changes with every write. Python 3.14 has no such
// thing, and there the number changes with every call: slower, but never stale.
inline uint64_t version_of(PyObject* dict) {
  if (!dict) return 0;
#if PY_VERSION_HEX < 0x030E0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  static uint64_t calls = 0;
  return ++calls;
#endif
}

}  // namespace paddle_moe
