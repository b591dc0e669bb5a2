// Tensors and their memory, below what Paddle offers to extensions.
#pragma once

#include <memory>
#include <vector>

#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_moe {

// Devices are GPU indices, or this.
constexpr int kHost = -1;

// Paddle 2.6 hides DenseTensor::Holder from extensions, but not from subclasses.
inline const std::shared_ptr<phi::Allocation>& storage_of(const phi::DenseTensor& tensor) {
  struct Subclass : phi::DenseTensor {
    static auto holder() { return &Subclass::holder_; }
  };
  return tensor.*Subclass::holder();
}

paddle::Tensor new_float64(const std::vector<int64_t>& shape, int device);
paddle::Tensor first_element(paddle::Tensor tensor);  // shrinks it to 0-d

void* current_stream_of(const paddle::Tensor& tensor);  // only in a build with CUDA

}  // namespace paddle_moe
