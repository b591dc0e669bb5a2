#include <deque>
#include <map>
#include <mutex>

#include "cuda/transfers.cuh"

namespace paddle_moe::cuda {
namespace {

// A loan of page-locked host memory, for one copy. The host may be many steps ahead of the GPU, so
// the memory is lent again only once the event behind that copy has passed. It is never freed, as
// that would wait for the GPU.
class PinnedBuffer {
 public:
  PinnedBuffer(int device, size_t bytes) : kind_(device, 4096) {
    while (kind_.second < bytes) kind_.second *= 2;
    if (borrow()) return;
    check(cudaHostAlloc(&slot_.memory, kind_.second, cudaHostAllocPortable),
          "allocating pinned memory");
    check(cudaEventCreateWithFlags(&slot_.copied, cudaEventDisableTiming), "creating an event");
  }
  PinnedBuffer(const PinnedBuffer&) = delete;
  ~PinnedBuffer() {
    const std::lock_guard lock(pool().mutex);
    pool().idle[kind_].push_back(slot_);
  }

  char* data() const { return static_cast<char*>(slot_.memory); }

  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind way, cudaStream_t stream) {
    check(cudaMemcpyAsync(to, from, bytes, way, stream), "queueing a copy");
    check(cudaEventRecord(slot_.copied, stream), "recording an event");
  }

  void wait() const { check(cudaEventSynchronize(slot_.copied), "waiting for a copy"); }

 private:
  using Kind = std::pair<int, size_t>;  // device and capacity
  struct Slot {
    void* memory;
    cudaEvent_t copied;
  };
  struct Pool {
    std::mutex mutex;
    std::map<Kind, std::deque<Slot>> idle;
  };

  static Pool& pool() {
    static Pool& pool = *new Pool;  // never destroyed, as the CUDA runtime may be gone by then
    return pool;
  }

  bool borrow() {
    const std::lock_guard lock(pool().mutex);
    std::deque<Slot>& idle = pool().idle[kind_];
    if (idle.empty() || cudaEventQuery(idle.front().copied) != cudaSuccess) return false;
    slot_ = idle.front();
    idle.pop_front();
    return true;
  }

  Kind kind_;
  Slot slot_{};
};

class PinnedDownload : public Download {
 public:
  PinnedDownload(int device, cudaStream_t stream, const double* source, int64_t count)
      : buffer_(device, count * sizeof(double)), count_(count) {
    buffer_.copy(buffer_.data(), source, count * sizeof(double), cudaMemcpyDeviceToHost, stream);
  }

  std::vector<double> values() override {
    buffer_.wait();
    const auto* first = reinterpret_cast<const double*>(buffer_.data());
    return {first, first + count_};
  }

 private:
  PinnedBuffer buffer_;
  int64_t count_;
};

}  // namespace

void Mirror::update(const Device& device, cudaStream_t stream, uint64_t revision,
                    std::initializer_list<Bytes> arrays) {
  if (reusable_ && revision == revision_ && stream == stream_) return;

  reusable_ = false;
  offsets_.clear();
  size_t bytes = 0;
  for (const Bytes& array : arrays) {
    offsets_.push_back(bytes);
    bytes += (array.size + 15) / 16 * 16;
  }
  memory_ = device.allocate(bytes);

  PinnedBuffer buffer(device.index, bytes);
  const size_t* offset = offsets_.data();
  for (const Bytes& array : arrays) {
    if (array.size) memcpy(buffer.data() + *offset, array.data, array.size);
    ++offset;
  }
  buffer.copy(memory_.get(), buffer.data(), bytes, cudaMemcpyHostToDevice, stream);
  revision_ = revision;
  stream_ = stream;
  reusable_ = true;
}

std::unique_ptr<Download> start_download(int device, cudaStream_t stream, const double* source,
                                         int64_t count) {
  return std::make_unique<PinnedDownload>(device, stream, source, count);
}

}  // namespace paddle_moe::cuda
