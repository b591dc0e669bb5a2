// The CUDA backend, behind a header that needs neither CUDA nor Paddle.
#pragma once

#include <functional>
#include <memory>

#include "core/backend.h"

namespace paddle_moe::cuda {

// What the framework provides for one GPU.
struct Device {
  int index;
  std::function<void*()> current_stream;  // of the current device
  // Memory for use on the current stream. It may be released while work on that stream is queued.
  std::function<std::shared_ptr<void>(size_t bytes)> allocate;
};

std::unique_ptr<Backend> make_backend(Device device);

}  // namespace paddle_moe::cuda
