// Between Paddle's tensors and plain pointers.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "core/backend.h"
#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_moe {

// Reaches Python as a TypeError, and its base class as a ValueError.
struct WrongType : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Devices are GPU indices, or this.
constexpr int kHost = -1;

// Says what to call the tensor at a position, for an error message.
using Namer = std::function<std::string(size_t position)>;

struct Elements {
  char* data;  // of the first element; null if there is none
  int64_t size;
  DType dtype;
  int device;
  bool contiguous;
};

// Paddle 2.6 hides DenseTensor::Holder from extensions, but not from subclasses.
inline const std::shared_ptr<phi::Allocation>& storage_of(const phi::DenseTensor& tensor) {
  struct Subclass : phi::DenseTensor {
    static auto holder() { return &Subclass::holder_; }
  };
  return tensor.*Subclass::holder();
}

// Null for a sparse, distributed or undefined tensor.
inline const phi::DenseTensor* as_dense(const paddle::Tensor& tensor) {
  const phi::TensorBase* impl = tensor.impl().get();
  return impl && tensor.is_dense_tensor() ? static_cast<const phi::DenseTensor*>(impl) : nullptr;
}

// Nothing unless the tensor is sound, contiguous and not empty.
std::optional<Elements> plain_elements_of(const phi::DenseTensor& tensor);

// Each throws if the tensor cannot be used, saying which one and why.
const phi::DenseTensor& require_dense(const paddle::Tensor& tensor, const Namer& name,
                                      size_t position);
Elements elements_of(const phi::DenseTensor& tensor, const Namer& name, size_t position);
Region region_of(const phi::DenseTensor& tensor, const Elements& elements, const Namer& name,
                 size_t position);
int device_of(const phi::Place& place, const Namer& name, size_t position);
Scalar scalar_of(const paddle::Tensor& tensor, int device, const std::string& name);

std::string name_of_device(int device);
paddle::Tensor new_float64(const std::vector<int64_t>& shape, int device);
paddle::Tensor first_element(paddle::Tensor tensor);  // shrinks it to 0-d

inline double* doubles_of(const paddle::Tensor& tensor) {
  return static_cast<double*>(const_cast<void*>(as_dense(tensor)->data()));
}

// Settles on the one device that the tensors of a call share.
class CommonDevice {
 public:
  void include(int device, const Namer& name, size_t position) {
    if (found_ && device != device_) refuse(device, name, position);
    if (!found_) found_ = true, device_ = device, position_ = position;
  }
  bool is(int device) const { return found_ && device_ == device; }
  int value_or(int fallback) const { return found_ ? device_ : fallback; }

 private:
  [[noreturn]] void refuse(int device, const Namer& name, size_t position) const;

  bool found_ = false;
  int device_ = kHost;
  size_t position_ = 0;
};

}  // namespace paddle_moe
