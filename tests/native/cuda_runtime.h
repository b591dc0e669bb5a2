// Just enough of CUDA to run the kernels' source on a CPU, under the sanitizers. It checks their
// logic, their addresses and the order of their uploads. It says nothing about a real GPU.
//
// A stream is a queue that runs only when it is synchronised, so the host is always far ahead of
// it. A block's threads are fibers that take turns from one barrier to the next.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned size = 0) : x(size) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline dim3 threadIdx, blockIdx, gridDim;

namespace simulation {

struct Stream {
  std::deque<std::function<void()>> work;
  bool capturing = false;
};

inline int launches = 0, synchronisations = 0, uploads = 0;

class Block {
 public:
  void run(unsigned threads, const std::function<void()>& kernel) {
    constexpr size_t kStack = 1 << 16;
    stacks_.resize(threads * kStack);
    fibers_.assign(threads, {});
    kernel_ = &kernel;
    // Forward and backward in turn, so that a missing barrier shows in one of the two.
    backward_ = !backward_;
    for (unsigned thread = 0; thread < threads; ++thread) {
      ucontext_t& context = fibers_[thread].context;
      getcontext(&context);
      context.uc_stack = {&stacks_[thread * kStack], 0, kStack};
      context.uc_link = &scheduler_;
      makecontext(&context, enter, 0);
    }
    for (unsigned running = threads; running > 0;) {
      for (unsigned turn = 0; turn < threads; ++turn) {
        threadIdx.x = backward_ ? threads - 1 - turn : turn;
        if (!fibers_[threadIdx.x].done) swapcontext(&scheduler_, &fibers_[threadIdx.x].context);
      }
      running = 0;
      for (const Fiber& fiber : fibers_) running += !fiber.done;
      if (running != 0 && running != threads) abort();  // a barrier that only some threads reach
    }
  }

  void barrier() { swapcontext(&fibers_[threadIdx.x].context, &scheduler_); }

  static Block& get() {
    static Block block;
    return block;
  }

 private:
  struct Fiber {
    ucontext_t context;
    bool done;
  };

  static void enter() {
    (*get().kernel_)();
    get().fibers_[threadIdx.x].done = true;
  }

  std::vector<char> stacks_;
  std::vector<Fiber> fibers_;
  ucontext_t scheduler_;
  const std::function<void()>* kernel_ = nullptr;
  bool backward_ = false;
};

}  // namespace simulation

inline void __syncthreads() { simulation::Block::get().barrier(); }
inline void __threadfence_system() {}
inline uint4 __ldcg(const uint4* address) { return *address; }
inline void __stcg(uint4* address, uint4 value) { *address = value; }

inline double __shfl_down_sync(unsigned, double value, int distance) {
  static double offered[2][1024];  // two sets, so that one barrier a call is enough
  static unsigned calls[1024];
  double* now = offered[calls[threadIdx.x]++ % 2];
  now[threadIdx.x] = value;
  __syncthreads();
  return threadIdx.x % 32 + distance < 32 ? now[threadIdx.x + distance] : value;
}

enum cudaError_t { cudaSuccess, cudaErrorNotReady, cudaErrorNoKernelImageForDevice };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum { cudaHostAllocPortable = 1, cudaHostAllocMapped = 2, cudaEventDisableTiming = 2 };
using cudaStream_t = simulation::Stream*;
using cudaEvent_t = int*;  // how many of its recordings are still queued

inline const char* cudaGetErrorString(cudaError_t) { return "simulated"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}

inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  static auto& never_freed = *new std::vector<void*>;
  never_freed.push_back(*memory = malloc(bytes));
  return cudaSuccess;
}

inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = new int(0), cudaSuccess;
}
inline cudaError_t cudaEventQuery(cudaEvent_t event) {
  return *event ? cudaErrorNotReady : cudaSuccess;
}
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ++*event;
  stream->work.push_back([event] { --*event; });
  return cudaSuccess;
}

inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t stream) {
  simulation::uploads += kind == cudaMemcpyHostToDevice;
  stream->work.push_back([=] { memcpy(to, from, bytes); });
  return cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++simulation::synchronisations;
  for (; !stream->work.empty(); stream->work.pop_front()) stream->work.front()();
  return cudaSuccess;
}

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 blocks, dim3 threads, void** pointers,
                             size_t, cudaStream_t stream) {
  ++simulation::launches;
  stream->work.push_back([=, arguments = *static_cast<Arguments*>(pointers[0])] {
    gridDim.x = std::min(blocks.x, 3u);  // few, so that kernels have to stride
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
      simulation::Block::get().run(threads.x, [&] { kernel(arguments); });
    }
  });
  return cudaSuccess;
}
