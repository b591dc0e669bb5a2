#include "paddle/backends.h"

#include "cpu/backend.h"
#include "paddle/tensors.h"

#if defined(PADDLE_MOE_WITH_CUDA)
#include "cuda/backend.h"
#endif

namespace paddle_moe {

namespace {

#if defined(PADDLE_MOE_WITH_CUDA)
std::unique_ptr<Backend> make_gpu_backend(int device) {
  // Paddle's Stream classes need headers that its wheels lack, but any tensor gives the
  // current device's stream.
  const auto stream = [probe = new_float64({1}, device)]() { return current_stream_of(probe); };
  const auto allocate = [device](size_t bytes) {
    const paddle::Tensor tensor = new_float64({static_cast<int64_t>((bytes + 7) / 8)}, device);
    return std::shared_ptr<void>(tensor.impl(), doubles_of(tensor));
  };
  return cuda::make_backend({device, stream, allocate});
}
#else
std::unique_ptr<Backend> make_gpu_backend(int device) {
  throw std::runtime_error(
      "The tensors are on " + name_of_device(device) +
      ", but paddle_moe was built without CUDA. With nvcc on PATH and PADDLE_MOE_CUDA_ARCHS "
      "not set to 'none', run in its source folder: pip install --no-build-isolation "
      "--force-reinstall --no-deps --no-cache-dir .");
}
#endif

}  // namespace

Backend& Backends::on(int device) {
  std::unique_ptr<Backend>& backend = backends_[device];
  if (!backend) backend = device == kHost ? cpu::make_backend() : make_gpu_backend(device);
  return *backend;
}

}  // namespace paddle_moe
