// Gets tables to the GPU, and results back, without waiting for the work that is queued there.
#pragma once

#include <initializer_list>
#include <vector>

#include "cuda/backend.h"
#include "cuda/runtime.cuh"

namespace paddle_moe::cuda {

struct Bytes {
  const void* data;
  size_t size;

  template <class T>
  Bytes(const std::vector<T>& values) : data(values.data()), size(values.size() * sizeof(T)) {}
};

// A copy of some host arrays on a device.
class Mirror {
 public:
  // Queues the copy, unless this stream has been sent this revision already.
  void update(const Device& device, cudaStream_t stream, uint64_t revision,
              std::initializer_list<Bytes> arrays);

  template <class T>
  const T* array(int index) const {
    return reinterpret_cast<const T*>(static_cast<const char*>(memory_.get()) + offsets_[index]);
  }

 private:
  std::shared_ptr<void> memory_;
  std::vector<size_t> offsets_;
  uint64_t revision_ = 0;
  cudaStream_t stream_ = nullptr;
  bool reusable_ = false;
};

std::unique_ptr<Download> start_download(int device, cudaStream_t stream, const double* source,
                                         int64_t count);

}  // namespace paddle_moe::cuda
