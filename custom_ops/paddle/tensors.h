// Between Paddle's tensors and plain pointers.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "core/backend.h"
#include "paddle/compat/storage.h"

namespace paddle_moe {

// Reaches Python as a TypeError, and its base class as a ValueError.
struct WrongType : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Says what to call the tensor at a position, for an error message.
using Namer = std::function<std::string(size_t position)>;

struct Elements {
  char* data;  // of the first element; null if there is none
  int64_t size;
  DType dtype;
  int device;
  bool contiguous;
};

// Null for a sparse, distributed or undefined tensor.
inline const phi::DenseTensor* as_dense(const paddle::Tensor& tensor) {
  const phi::TensorBase* impl = tensor.impl().get();
  return impl && tensor.is_dense_tensor() ? static_cast<const phi::DenseTensor*>(impl) : nullptr;
}

// Nothing unless the tensor is sound, contiguous and not empty.
std::optional<Elements> plain_elements_of(const phi::DenseTensor& tensor, bool takes_int16 = false);

// Each throws if the tensor cannot be used, saying which one and why.
const phi::DenseTensor& require_dense(const paddle::Tensor& tensor, const Namer& name,
                                      size_t position);
// With `takes_int16`, such a tensor passes as the bits of a bfloat16 one.
Elements elements_of(const phi::DenseTensor& tensor, const Namer& name, size_t position,
                     bool takes_int16 = false);
Region region_of(const phi::DenseTensor& tensor, const Elements& elements, const Namer& name,
                 size_t position);
int device_of(const phi::Place& place, const Namer& name, size_t position);
Scalar scalar_of(const paddle::Tensor& tensor, int device, const std::string& name);
Flag flag_of(const paddle::Tensor& tensor, int device);

std::string name_of_device(int device);

inline double* doubles_of(const paddle::Tensor& tensor) {
  return static_cast<double*>(const_cast<void*>(as_dense(tensor)->data()));
}

inline int device_of(const paddle::Tensor& tensor) {
  return tensor.is_gpu() ? tensor.place().GetDeviceId() : kHost;
}

template <class T>
bool is_same_object(const std::weak_ptr<T>& old, const std::shared_ptr<T>& now) {
  return !old.owner_before(now) && !now.owner_before(old);
}

// Settles on the one device that the tensors of a call share.
class CommonDevice {
 public:
  void include(int device, const Namer& name, size_t position) {
    if (found_ && device != device_) throw_mismatch(device, name, position);
    if (!found_) found_ = true, device_ = device, position_ = position;
  }
  bool is(int device) const { return found_ && device_ == device; }
  int value_or(int fallback) const { return found_ ? device_ : fallback; }

 private:
  [[noreturn]] void throw_mismatch(int device, const Namer& name, size_t position) const;

  bool found_ = false;
  int device_ = kHost;
  size_t position_ = 0;
};

}  // namespace paddle_moe
