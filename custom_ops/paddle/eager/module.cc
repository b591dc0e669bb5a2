// Eager mode's way in. Paddle's op dispatcher costs a microsecond or more a tensor; this does not.
// Every call keeps the GIL, so no other thread can free a tensor while its pointer is in a table.
#include <pybind11/numpy.h>

#include "cpu/threads.h"
#include "cpu/variants.h"
#include "paddle/eager/gradient_record.h"
#include "paddle/eager/gradient_table.h"
#include "paddle/eager/pieces.h"

namespace paddle_moe {
namespace {

// Read from the file before it is loaded, since loading it under another Paddle can crash.
const char kBuildStamp[] = "paddle_moe built for <" PADDLE_MOE_BUILT_FOR ">";

// Never destroyed, as Paddle's allocator may be gone by then.
Workspace& workspace = *new Workspace;
Backends& backends = *new Backends;
CopyScaleAddBatch& copy_batch = *new CopyScaleAddBatch;

std::unique_ptr<Download> download(py::handle object) {
  const paddle::Tensor& tensor = require_tensor(object, "tensor");
  if (tensor.numel() == 0) return backends.on(kHost).download(nullptr, 0);
  return backends.on(device_of(tensor)).download(doubles_of(tensor), tensor.numel());
}

void copy_scale_add(py::handle source, py::handle target, double factor, bool adds) {
  const Elements to = flat_elements_of(target, "The target");
  const Elements from = source.is_none() ? Elements{nullptr, to.size, to.dtype, to.device}
                                         : flat_elements_of(source, "The source");
  if (from.size != to.size || from.device != to.device)
    throw std::invalid_argument("The source and the target differ in size or device.");
  copy_batch.begin();
  copy_batch.add({from.data, to.data, to.size, factor, nullptr, from.dtype, to.dtype, adds});
  copy_batch.run(to.device);
}

void fill_zeros(py::handle tensor) {
  const phi::DenseTensor* dense = as_dense(require_tensor(tensor, "The tensor"));
  const auto to = dense ? plain_elements_of(*dense, /*takes_int16=*/true) : std::nullopt;
  if (!to) throw std::invalid_argument("The tensor must be contiguous, and of floats or int16.");
  copy_batch.begin();
  copy_batch.add({nullptr, to->data, to->size, 1, nullptr, to->dtype, to->dtype, false});
  copy_batch.run(to->device);
}

// The experts' loops on one row, without the matmuls around them, which are Paddle's. Gives the
// result, the gradients of the gate and the up projection, and that of the share.
std::vector<float> swiglu_row(const std::vector<float>& gate_and_up, float share) {
  const auto width = static_cast<int64_t>(gate_and_up.size() / 2);
  const cpu::SwigluRow row{gate_and_up.data(), width, share};
  std::vector<float> results(3 * width + 1);
  cpu::active_variant().swiglu(row, results.data());
  results.back() = cpu::active_variant().swiglu_backward(row, results.data(), &results[width]);
  return results;
}

py::object fingerprint(py::handle tensor) {
  const Elements own = flat_elements_of(tensor, "The tensor");
  const paddle::Tensor parts = new_float64({kFingerprintParts}, own.device);
  const FingerprintInput input{own.data, own.size, static_cast<int>(size_of(own.dtype))};
  backends.on(own.device).fingerprint(input, doubles_of(parts));
  return to_python(parts);
}

Workspace::Tensors unpack(const py::list& list) {
  Workspace::Tensors tensors;
  tensors.reserve(list.size());
  for (const py::handle item : list) {
    tensors.push_back(as_tensor(item.ptr()));
    if (!tensors.back())
      require_tensor(item, "tensors[" + std::to_string(tensors.size() - 1) + "]");
  }
  return tensors;
}

// Lets autograd notice that a tensor it has saved was overwritten.
void mark_written(const Workspace::Tensors& tensors) {
  for (const paddle::Tensor* tensor : tensors)
    const_cast<paddle::Tensor*>(tensor)->bump_inplace_version();
}

void bind_operators(py::module_& module) {
  module.def("norm_power", [](const py::list& list, Order order, bool per_tensor, int device,
                              bool is_exact) {
    return to_python(workspace.norm_power(unpack(list), order, per_tensor, device, is_exact));
  });
  module.def("scale", [](const py::list& list, py::handle factor) {
    const paddle::Tensor* factor_tensor = as_tensor(factor.ptr());
    const double value = factor_tensor ? 0 : factor.cast<double>();
    const Workspace::Tensors tensors = unpack(list);
    workspace.scale(tensors, value, factor_tensor);
    mark_written(tensors);
  });
  module.def("clip_by_global_norm", [](const py::list& list, double max_norm, int device) {
    const Workspace::Tensors tensors = unpack(list);
    const paddle::Tensor norm = workspace.clip_by_global_norm(tensors, max_norm, device);
    mark_written(tensors);
    return to_python(norm);
  });
  module.def("clip_result",
             [](py::handle total, double max_norm, Order order, bool skip_nonfinite) {
               return to_python(workspace.clip_result(require_tensor(total, "total"),
                                                      {max_norm, order, skip_nonfinite}));
             });
  module.def("swiglu_row", swiglu_row);
  module.def("any_distributed", [](const py::list& list) {
    for (const paddle::Tensor* tensor : unpack(list)) {
      if (tensor->impl() && tensor->is_dist_tensor()) return true;
    }
    return false;
  });
}

void bind_reducer(py::module_& module) {
  module.def("copy_scale_add", copy_scale_add);
  module.def("fill_zeros", fill_zeros);
  module.def("fingerprint", fingerprint);
  py::enum_<Part>(module, "Part", py::module_local())
      .value("GRADIENT", Part::kGradient)
      .value("WEIGHT", Part::kWeight);
  using Parameters = std::shared_ptr<ParameterList>;
  py::class_<ParameterList, Parameters>(module, "ParameterList", py::module_local())
      .def(py::init<py::list>())
      .def("changes", &ParameterList::changes)
      .def("gradient_states", &ParameterList::gradient_states)
      .def("selected", &ParameterList::selected)
      .def("__getitem__", &ParameterList::parameter)
      .def("__len__", &ParameterList::size);
  py::class_<Route>(module, "Route", py::module_local())
      .def(py::init<Parameters, Part, std::vector<Route::Span>>())
      .def("pack", &Route::pack)
      .def("unpack", &Route::unpack)
      .def("scale", &Route::scale)
      .def("squares", &Route::squares)
      .def("misplaced", &Route::misplaced);
  py::class_<GradientRecord>(module, "GradientRecord", py::module_local())
      .def(py::init<Parameters, std::vector<size_t>>())
      .def("remember", &GradientRecord::remember)
      .def("state", &GradientRecord::state)
      .def("states", &GradientRecord::states)
      .def("version", &GradientRecord::version)
      .def("squares", &GradientRecord::squares)
      .def("scale", &GradientRecord::scale);
}

// For NumPy's arrays, on their way to a file or a state_dict and back.
void bind_compact_state(py::module_& module) {
  module.def("joined", py::vectorize([](uint16_t weight, int16_t remainder) {
               return joined<float, uint32_t>(widen(BFloat16{weight}), uint16_t(remainder));
             }));
  module.def("remainder_of",
             py::vectorize([](float master) { return int16_t(carry_safe<uint32_t>(master)); }));
}

void bind_settings(py::module_& module) {
  module.attr("build_stamp") = kBuildStamp;
  module.attr("cuda_archs") = PADDLE_MOE_CUDA_ARCHS;
  module.attr("nvcc_warning") = PADDLE_MOE_NVCC_WARNING;
  module.def("set_num_threads", cpu::set_num_threads);
  module.def("get_num_threads", cpu::get_num_threads);
  module.def("set_vector_path", cpu::set_variant);
  module.def("get_vector_path", [] { return cpu::active_variant().name; });
  module.def("vector_paths", [] {
    std::vector<std::string> names;
    for (const cpu::Variant* variant : cpu::supported_variants()) names.push_back(variant->name);
    return names;
  });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  find_tensor_type();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const WrongType& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
  });
  py::enum_<Order>(module, "Order", py::module_local())
      .value("MAX", Order::kMax)
      .value("L1", Order::kL1)
      .value("L2", Order::kL2);
  py::enum_<Source>(module, "Source", py::module_local())
      .value("PAIRS", Source::kPairs)
      .value("PARAMETERS", Source::kParameters);
  py::enum_<RuleKind>(module, "RuleKind", py::module_local())
      .value("Z_CLIP", RuleKind::kZClip)
      .value("ADA_GC", RuleKind::kAdaGC)
      .value("SKIP_SPIKES", RuleKind::kSkipSpikes);
  py::class_<Download>(module, "Download", py::module_local())
      .def(py::init(&download))
      .def("values", &Download::values);
  py::class_<GradientTable>(module, "GradientTable", py::module_local())
      .def(py::init())
      .def("load", &GradientTable::load)
      .def("measure", &GradientTable::measure)
      .def("replica_checksum", &GradientTable::replica_checksum)
      .def("decide", &GradientTable::decide)
      .def("clip_infos", &GradientTable::clip_infos)
      .def("forget", &GradientTable::forget)
      .def_property_readonly("device", &GradientTable::device)
      .def_property_readonly("missing", &GradientTable::missing);
  py::enum_<UpdateRule>(module, "UpdateRule", py::module_local())
      .value("SGD", UpdateRule::kSgd)
      .value("ADAM", UpdateRule::kAdam)
      .value("AMSGRAD", UpdateRule::kAmsGrad);
  py::class_<Updater>(module, "Updater", py::module_local())
      .def(py::init<UpdateRule>())
      .def("load", &Updater::load)
      .def("load_items", &Updater::load_items)
      .def("run", &Updater::run)
      .def("forget", &Updater::forget)
      .def("loaded_matrices", &Updater::loaded_matrices);
  py::class_<Pieces>(module, "Pieces", py::module_local())
      .def(py::init<std::vector<Pieces::Entry>, std::vector<double>, std::vector<Pieces::Flags>>(),
           py::arg("entries"), py::arg("scales"), py::arg("flags") = py::tuple())
      .def("advance", &Pieces::advance)
      .def("move", &Pieces::move)
      .def("copy", &Pieces::copy, py::arg("source"), py::arg("target"), py::arg("shift") = 0.0)
      .def("normalise", &Pieces::normalise);
  bind_operators(module);
  bind_reducer(module);
  bind_compact_state(module);
  bind_settings(module);
}

}  // namespace paddle_moe
