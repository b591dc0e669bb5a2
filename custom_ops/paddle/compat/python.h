// Reads Python's tensors and parameters without copying them or running Python code, which takes
// the internals of both Paddle and CPython.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "paddle/tensors.h"

#if PY_VERSION_HEX >= 0x030E0000
#error "paddle_moe needs Python 3.10 to 3.13: later versions have no dict version to cache by."
#endif

namespace paddle_moe {

namespace py = pybind11;

void find_tensor_type();                            // once, before any of the following
const paddle::Tensor* as_tensor(PyObject* object);  // null if it is something else
const paddle::Tensor& require_tensor(py::handle object, const std::string& name);
py::object to_python(const paddle::Tensor& tensor);
std::string name_of_parameter(PyObject* parameter);  // as in: parameter 'h.0.ln_1.weight'
Flag flag_of(py::handle flag, int device);           // from None, a bool or a tensor

// The gradient that backward has left on a trainable parameter, or null.
// Stops backward from replacing a gradient that was cleared, and that we are about to fill.
void keep_adding_to_gradient(PyObject* parameter);

bool stops_gradient(PyObject* parameter);
const paddle::Tensor* gradient_of(const paddle::Tensor& parameter);

// Where an object keeps its __dict__, or null.
inline PyObject** attributes_slot(PyObject* object) { return _PyObject_GetDictPtr(object); }

// Its __dict__, borrowed, or null.
inline PyObject* attributes_of(PyObject* object) {
  PyObject** dict = attributes_slot(object);
  return dict ? *dict : nullptr;
}

inline bool has_died(PyObject* weak_reference) {
  PyObject* target = reinterpret_cast<PyWeakReference*>(weak_reference)->wr_object;
  return target == Py_None || Py_REFCNT(target) == 0;
}

// A number that no other dict has, and that changes with every write.
inline uint64_t version_of(PyObject* dict) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return dict ? reinterpret_cast<PyDictObject*>(dict)->ma_version_tag : 0;
#pragma GCC diagnostic pop
}

}  // namespace paddle_moe
