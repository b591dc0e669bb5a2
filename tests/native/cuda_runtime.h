// Just enough of CUDA to run the kernels' source on a CPU, under the sanitizers. It checks their
// logic, their addresses and the order of their uploads. It says nothing about a real GPU.
//
// It promises no more than CUDA does:
// - A stream is a queue that runs only when it is waited for, so the host is always far ahead.
// - Blocks run in a changing order, and so do a block's warps. Each warp runs as far as it can
//   before the next starts, and a shuffle holds up its own warp alone.
// - The host may not touch device memory, and only copies of pinned memory leave it running.
#pragma once

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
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

inline int launches = 0, waits = 0, uploads = 0;
inline auto& pinned = *new std::map<char*, size_t>;  // never freed, as in the product
inline std::map<char*, size_t> device_memory;
inline int current_device = 0;

inline bool is_pinned(const void* address) {
  return pinned.count(static_cast<char*>(const_cast<void*>(address)));
}

// Runs a stream's work for as long as `pending()`.
template <class Pending>
void run(Stream& stream, Pending pending) {
  for (const auto& [start, size] : device_memory) ASAN_UNPOISON_MEMORY_REGION(start, size);
  for (; pending(); stream.work.pop_front()) stream.work.front()();
  for (const auto& [start, size] : device_memory) ASAN_POISON_MEMORY_REGION(start, size);
}

// As Paddle's allocator gives it. Once released it stays good for the work that is queued on its
// stream, and for nothing else: not for another stream, and not for a captured graph.
inline std::shared_ptr<void> allocate(Stream& stream, size_t bytes) {
  char* memory = static_cast<char*>(malloc(bytes));
  ASAN_POISON_MEMORY_REGION(memory, device_memory[memory] = bytes);
  const auto release = [memory] { device_memory.erase(memory), free(memory); };
  return {memory, [&stream, release](void*) { stream.work.push_back(release); }};
}

class Block {
 public:
  enum State { kRunning, kAtShuffle, kAtBarrier, kDone };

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
    do {
      for (unsigned turn = 0; turn < threads; turn += 32) {
        const unsigned first = backward_ ? threads - 32 - turn : turn;
        do {
          for (unsigned lane = 0; lane < 32; ++lane) {
            threadIdx.x = first + (backward_ ? 31 - lane : lane);
            swapcontext(&scheduler_, &fibers_[threadIdx.x].context);
          }
        } while (common_state(first, 32) == kAtShuffle);
      }
    } while (common_state(0, threads) == kAtBarrier);
  }

  void pause(State state) {
    fibers_[threadIdx.x].state = state;
    swapcontext(&fibers_[threadIdx.x].context, &scheduler_);
  }

  static Block& get() {
    static Block block;
    return block;
  }

 private:
  struct Fiber {
    ucontext_t context;
    State state;
  };

  State common_state(unsigned first, unsigned count) const {
    for (unsigned thread = first; thread < first + count; ++thread) {
      if (fibers_[thread].state != fibers_[first].state) abort();  // only some have come there
    }
    return fibers_[first].state;
  }

  static void enter() {
    (*get().kernel_)();
    get().fibers_[threadIdx.x].state = kDone;
  }

  std::vector<char> stacks_;
  std::vector<Fiber> fibers_;
  ucontext_t scheduler_;
  const std::function<void()>* kernel_ = nullptr;
  bool backward_ = false;
};

}  // namespace simulation

inline void __syncthreads() { simulation::Block::get().pause(simulation::Block::kAtBarrier); }
inline uint4 __ldcg(const uint4* address) { return *address; }
inline void __stcg(uint4* address, uint4 value) { *address = value; }

inline void atomicAdd(unsigned long long* address, unsigned long long value) { *address += value; }

template <class T>
T __shfl_down_sync(unsigned, T value, int distance) {
  static T offered[2][1024];  // two sets, so that one pause a call is enough
  static unsigned calls[1024];
  T* now = offered[calls[threadIdx.x]++ % 2];
  now[threadIdx.x] = value;
  simulation::Block::get().pause(simulation::Block::kAtShuffle);
  return threadIdx.x % 32 + distance < 32 ? now[threadIdx.x + distance] : value;
}

enum cudaError_t { cudaSuccess, cudaErrorNotReady, cudaErrorNoKernelImageForDevice };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum { cudaHostAllocPortable = 1, cudaEventDisableTiming = 2 };
using cudaStream_t = simulation::Stream*;
struct Event {
  int queued;  // recordings
  cudaStream_t stream;
};
using cudaEvent_t = Event*;

inline const char* cudaGetErrorString(cudaError_t) { return "simulated"; }
inline cudaError_t cudaGetDevice(int* device) {
  return *device = simulation::current_device, cudaSuccess;
}
inline cudaError_t cudaSetDevice(int device) {
  return simulation::current_device = device, cudaSuccess;
}

inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  simulation::pinned[static_cast<char*>(*memory = malloc(bytes))] = bytes;
  return cudaSuccess;
}

inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = new Event{}, cudaSuccess;
}
inline cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->queued ? cudaErrorNotReady : cudaSuccess;
}
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {event->queued + 1, stream};
  stream->work.push_back([event] { --event->queued; });
  return cudaSuccess;
}
inline cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  simulation::waits += event->queued > 0;
  simulation::run(*event->stream, [&] { return event->queued > 0; });
  return cudaSuccess;
}

inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++simulation::waits;
  simulation::run(*stream, [&] { return !stream->work.empty(); });
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  stream->work.push_back([=] { memset(memory, value, bytes); });
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t stream) {
  const bool is_upload = kind == cudaMemcpyHostToDevice;
  simulation::uploads += is_upload;
  stream->work.push_back([=] { memcpy(to, from, bytes); });
  return simulation::is_pinned(is_upload ? from : to) ? cudaSuccess : cudaStreamSynchronize(stream);
}

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 blocks, dim3 threads, void** pointers,
                             size_t, cudaStream_t stream) {
  ++simulation::launches;
  stream->work.push_back([=, arguments = *static_cast<Arguments*>(pointers[0])] {
    gridDim.x = std::min(blocks.x, 3u);  // few, so that kernels have to stride
    static unsigned first = 0;
    ++first;
    for (unsigned turn = 0; turn < gridDim.x; ++turn) {
      blockIdx.x = (first + turn) % gridDim.x;
      simulation::Block::get().run(threads.x, [&] { kernel(arguments); });
    }
  });
  return cudaSuccess;
}
