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

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "asking for the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "selecting the device");
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

// Page-locked host memory. It can be had while a graph is being captured, too.
inline void* allocate_pinned(size_t bytes) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  void* memory = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "allocating pinned memory");
  return memory;
}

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
