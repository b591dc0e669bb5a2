#include "paddle/tensors.h"

namespace paddle_moe {
namespace {

constexpr const char* kFreed = " has no storage: it was freed or never initialised. Leave it out.";

std::optional<DType> dtype_of(phi::DataType dtype, bool takes_int16) {
  if (dtype == phi::DataType::FLOAT32) return DType::kFloat32;
  if (dtype == phi::DataType::BFLOAT16) return DType::kBFloat16;
  if (dtype == phi::DataType::FLOAT16) return DType::kFloat16;
  if (dtype == phi::DataType::FLOAT64) return DType::kFloat64;
  if (takes_int16 && dtype == phi::DataType::INT16) return DType::kBFloat16;
  return std::nullopt;
}

std::optional<int> known_device(const phi::Place& place) {
  const phi::AllocationType type = place.GetType();
  if (type == phi::AllocationType::CPU || type == phi::AllocationType::GPUPINNED) return kHost;
  if (type == phi::AllocationType::GPU) return place.GetDeviceId();
  return std::nullopt;
}

// The number of elements, and whether they lie side by side in order.
std::pair<int64_t, bool> extent_of(const phi::DenseTensorMeta& meta) {
  const int rank = meta.dims.size();
  const bool has_strides = meta.strides.size() == rank;
  int64_t size = rank < 0 ? -1 : 1;
  bool contiguous = true;
  for (int axis = rank - 1; axis >= 0; --axis) {
    const int64_t length = meta.dims.Get()[axis];
    contiguous &= !has_strides || length == 1 || meta.strides.Get()[axis] == size;
    size *= length;
  }
  return {size, contiguous};
}

bool is_within(const phi::Allocation& storage, const char* data, int64_t bytes) {
  const int64_t start = data - static_cast<const char*>(storage.ptr());
  return start >= 0 && start + bytes <= static_cast<int64_t>(storage.size());
}

[[noreturn]] void throw_outside_storage(const phi::DenseTensor& tensor, const std::string& name) {
  throw std::invalid_argument(name + " reaches outside its storage of " +
                              std::to_string(storage_of(tensor)->size()) +
                              " bytes. Check its shape, strides and offset.");
}

}  // namespace

const phi::DenseTensor& require_dense(const paddle::Tensor& tensor, const Namer& name,
                                      size_t position) {
  if (const phi::DenseTensor* dense = as_dense(tensor)) return *dense;
  if (!tensor.impl()) throw std::invalid_argument(name(position) + kFreed);
  throw WrongType(name(position) +
                  " is not a dense tensor. Make it one first, as with to_dense().");
}

int device_of(const phi::Place& place, const Namer& name, size_t position) {
  if (const std::optional<int> device = known_device(place)) return *device;
  throw std::invalid_argument(name(position) + " is on " + place.DebugString() +
                              ". Move it to the CPU or to a CUDA GPU.");
}

std::optional<Elements> plain_elements_of(const phi::DenseTensor& tensor, bool takes_int16) {
  const auto [size, contiguous] = extent_of(tensor.meta());
  const phi::Allocation* storage = storage_of(tensor).get();
  if (size <= 0 || !contiguous || !storage || !storage->ptr()) return std::nullopt;
  const std::optional<DType> dtype = dtype_of(tensor.meta().dtype, takes_int16);
  const std::optional<int> device = known_device(storage->place());
  char* data = static_cast<char*>(storage->ptr()) + tensor.meta().offset;
  if (!dtype || !device || !is_within(*storage, data, size * size_of(*dtype))) return std::nullopt;
  return Elements{data, size, *dtype, *device, true};
}

Elements elements_of(const phi::DenseTensor& tensor, const Namer& name, size_t position,
                     bool takes_int16) {
  if (const std::optional<Elements> plain = plain_elements_of(tensor, takes_int16)) return *plain;
  const auto [size, contiguous] = extent_of(tensor.meta());
  const phi::Allocation* storage = storage_of(tensor).get();
  if (size < 0 || (size > 0 && (!storage || !storage->ptr()))) {
    throw std::invalid_argument(name(position) + kFreed);
  }
  const std::optional<DType> dtype = dtype_of(tensor.meta().dtype, takes_int16);
  if (!dtype) {
    throw WrongType(name(position) + " has dtype " + phi::DataTypeToString(tensor.meta().dtype) +
                    ". Use float16, bfloat16, float32 or float64.");
  }
  if (size == 0) return {nullptr, 0, *dtype, kHost, true};
  const int device = device_of(storage->place(), name, position);
  if (contiguous) throw_outside_storage(tensor, name(position));  // nothing else was left to fail
  return {static_cast<char*>(storage->ptr()) + tensor.meta().offset, size, *dtype, device, false};
}

Region region_of(const phi::DenseTensor& tensor, const Elements& elements, const Namer& name,
                 size_t position) {
  const phi::DenseTensorMeta& meta = tensor.meta();
  const Region region = Region::of(elements.data, size_of(elements.dtype), meta.dims.size(),
                                   meta.dims.Get(), meta.strides.Get());
  if (!is_within(*storage_of(tensor), region.data, region.extent()))
    throw_outside_storage(tensor, name(position));
  return region;
}

Scalar scalar_of(const paddle::Tensor& tensor, int device, const std::string& name) {
  const Namer namer = [&](size_t) { return name; };
  const Elements elements = elements_of(require_dense(tensor, namer, 0), namer, 0);
  if (elements.size != 1) {
    throw std::invalid_argument(name + " has " + std::to_string(elements.size) +
                                " elements. It must have one.");
  }
  const Scalar scalar{0, elements.data, elements.dtype};
  if (elements.device == kHost) return {scalar.get()};
  if (elements.device == device) return scalar;
  throw std::invalid_argument(name + " is on " + name_of_device(elements.device) +
                              ", the tensors on " + name_of_device(device) + ". Move it to them.");
}

Flag flag_of(const paddle::Tensor& tensor, int device) {
  const Namer name = [](size_t) { return "The skip flag"; };
  const phi::DenseTensor& dense = require_dense(tensor, name, 0);
  if (dense.dtype() != phi::DataType::BOOL || dense.numel() != 1 || !dense.initialized()) {
    throw WrongType("The skip flag must be a bool tensor of one element.");
  }
  const auto* value = static_cast<const bool*>(dense.data());
  const int own_device = device_of(dense.place(), name, 0);
  if (own_device == kHost) return {*value};
  if (own_device == device) return {false, value};
  throw std::invalid_argument("The skip flag is on " + name_of_device(own_device) +
                              ", the parameters on " + name_of_device(device) +
                              ". Move it to them.");
}

std::string name_of_device(int device) {
  return device == kHost ? "cpu" : "gpu:" + std::to_string(device);
}

void CommonDevice::throw_mismatch(int device, const Namer& name, size_t position) const {
  throw std::invalid_argument(name(position_) + " is on " + name_of_device(device_) + ", but " +
                              name(position) + " is on " + name_of_device(device) +
                              ". Move them to one device.");
}

}  // namespace paddle_moe
