// Errors, the current device and kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace paddle_moe::cuda {

constexpr int kThreads = 256;
constexpr int kBlocksPerProcessor = 4;  // leaves 64 registers a thread, enough not to spill
// Enough blocks for the scheduler to balance, few enough that a pass with nothing to do is cheap.
constexpr int64_t kMaxBlocks = 65536;

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  std::string message =
      std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Rebuild paddle_moe with this GPU's architecture in PADDLE_MOE_CUDA_ARCHS.";
  }
  throw std::runtime_error(message);
}

// Selects a device for as long as it lives, and throws if the stream is being captured: a graph
// would replay the addresses of tables that the framework's allocator has long given to others.
class DeviceGuard {
 public:
  // Paddle gives the stream of whichever device is current, so it is asked only now.
  template <class CurrentStream>
  DeviceGuard(int device, const CurrentStream& current_stream, cudaStream_t& stream)
      : DeviceGuard(device) {
    stream = static_cast<cudaStream_t>(current_stream());
    cudaStreamCaptureStatus capture;
    check(cudaStreamIsCapturing(stream, &capture), "asking whether a graph is being captured");
    if (capture == cudaStreamCaptureStatusNone) return;
    throw std::runtime_error(
        "paddle_moe's operators cannot be captured in a CUDA graph. Capture the forward and "
        "backward passes alone, and clip and step after the replay.");
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "asking for the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "selecting the device");
  }

  int device_, previous_ = 0;
};

// Kernels take one struct, and stride over their `work` items by the size of the grid.
template <class Arguments>
void launch(void (*kernel)(Arguments), int64_t work, cudaStream_t stream, Arguments arguments) {
  if (work == 0) return;
  void* pointers[] = {&arguments};
  const dim3 blocks(static_cast<unsigned>(work < kMaxBlocks ? work : kMaxBlocks));
  check(cudaLaunchKernel(kernel, blocks, dim3(kThreads), pointers, 0, stream),
        "launching a kernel");
}

}  // namespace paddle_moe::cuda
