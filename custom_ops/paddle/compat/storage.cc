#include "paddle/compat/storage.h"

#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/context_pool.h"

namespace paddle_moe {

// Only Paddle may construct a DenseTensor: its size depends on macros that Paddle was built with.
paddle::Tensor new_float64(const std::vector<int64_t>& shape, int device) {
  const phi::Place place = device == kHost ? phi::Place(phi::CPUPlace()) : phi::GPUPlace(device);
  paddle::Tensor tensor = paddle::experimental::empty({0}, phi::DataType::FLOAT64, phi::CPUPlace());
  auto& dense = static_cast<phi::DenseTensor&>(*tensor.impl());
  dense.Resize(common::make_ddim(shape));
  if (dense.numel() > 0) dense.AllocateFrom(paddle::GetAllocator(place), phi::DataType::FLOAT64);
  return tensor;
}

paddle::Tensor first_element(paddle::Tensor tensor) {
  static_cast<phi::DenseTensor&>(*tensor.impl()).Resize(common::make_ddim(std::vector<int64_t>{}));
  return tensor;
}

}  // namespace paddle_moe
