#include <deque>
#include <map>
#include <mutex>

#include "cuda/upload.cuh"

namespace paddle_moe::cuda {
namespace {

// The host may be many steps ahead of the GPU, so a pinned buffer is written again only once the
// event behind its last copy has passed. Until then another one is made.
class Staging {
 public:
  struct Buffer {
    char* memory;
    cudaEvent_t copied;
  };

  Buffer take(int device, size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto& queue = queues_[{device, capacity_for(bytes)}];
    if (!queue.empty() && cudaEventQuery(queue.front().copied) == cudaSuccess) {
      const Buffer oldest = queue.front();
      queue.pop_front();
      return oldest;
    }
    Buffer fresh{static_cast<char*>(allocate_pinned(capacity_for(bytes))), nullptr};
    check(cudaEventCreateWithFlags(&fresh.copied, cudaEventDisableTiming), "creating an event");
    return fresh;
  }

  void give_back(int device, size_t bytes, Buffer buffer, cudaStream_t stream) {
    check(cudaEventRecord(buffer.copied, stream), "recording an event");
    const std::lock_guard lock(mutex_);
    queues_[{device, capacity_for(bytes)}].push_back(buffer);
  }

 private:
  static size_t capacity_for(size_t bytes) {
    size_t capacity = 4096;
    while (capacity < bytes) capacity *= 2;
    return capacity;
  }

  std::mutex mutex_;
  std::map<std::pair<int, size_t>, std::deque<Buffer>> queues_;
};

// Never destroyed, as the CUDA runtime may be gone by then.
Staging& staging = *new Staging;

}  // namespace

void Mirror::update(const Device& device, cudaStream_t stream, uint64_t revision,
                    std::initializer_list<Bytes> arrays) {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture), "asking whether a graph is being captured");
  const bool capturing = capture != cudaStreamCaptureStatusNone;
  if (reusable_ && !capturing && revision == revision_ && stream == stream_) return;

  reusable_ = false;
  offsets_.clear();
  size_t bytes = 0;
  for (const Bytes& array : arrays) {
    offsets_.push_back(bytes);
    bytes += (array.size + 15) / 16 * 16;
  }
  memory_ = device.allocate(bytes);

  // A graph copies from its buffer at every replay, so it gets one that is never reused.
  const Staging::Buffer buffer =
      capturing ? Staging::Buffer{static_cast<char*>(allocate_pinned(bytes)), nullptr}
                : staging.take(device.index, bytes);
  const size_t* offset = offsets_.data();
  for (const Bytes& array : arrays) {
    if (array.size) memcpy(buffer.memory + *offset, array.data, array.size);
    ++offset;
  }
  check(cudaMemcpyAsync(memory_.get(), buffer.memory, bytes, cudaMemcpyHostToDevice, stream),
        "uploading the table");
  if (capturing) return;
  staging.give_back(device.index, bytes, buffer, stream);
  revision_ = revision;
  stream_ = stream;
  reusable_ = true;
}

}  // namespace paddle_moe::cuda
