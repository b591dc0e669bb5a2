#include "cpu/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace paddle_moe::cpu {
namespace {

// Long enough to bridge the two passes of a step, short enough not to disturb what runs next.
constexpr std::chrono::microseconds kStayAwake{100};

// Paddle's executor flushes subnormals to zero on its own threads, and workers would inherit that.
struct DefaultFloatMode {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  DefaultFloatMode() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatMode() { _mm_setcsr(saved); }
#endif
};

struct Job {
  const std::function<void(int64_t)>& task;
  const int64_t count;
  int vacancies;
  std::atomic<int64_t> next{0};
  std::atomic<int> helpers{0};

  void drain() {
    [[maybe_unused]] const DefaultFloatMode mode;
    for (int64_t index = next++; index < count; index = next++) task(index);
  }
};

class Pool {
 public:
  void run(Job& job) {
    const bool posted = post(job);
    job.drain();
    if (!posted) return;
    {
      const std::lock_guard lock(mutex_);
      job_ = nullptr;
    }
    while (job.helpers > 0) std::this_thread::yield();
  }

 private:
  // Fails while another thread's job has the workers; the caller then works alone.
  bool post(Job& job) {
    {
      const std::lock_guard lock(mutex_);
      if (job_) return false;
      try {
        for (; workers_ < job.vacancies; ++workers_) std::thread([this] { work(); }).detach();
      } catch (const std::system_error&) {
        // At the process's thread limit, the workers that exist give the same result.
      }
      job_ = &job;
      ++posted_;
    }
    wake_.notify_all();
    return true;
  }

  void work() {
    for (uint64_t seen = 0;;) {
      const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
      while (posted_ == seen && std::chrono::steady_clock::now() < bedtime) {
        std::this_thread::yield();
      }
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return posted_ != seen; });
      seen = posted_;
      Job* job = job_;
      if (!job || job->vacancies == 0) continue;
      --job->vacancies;
      ++job->helpers;
      lock.unlock();
      job->drain();
      --job->helpers;
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<uint64_t> posted_{0};
  Job* job_ = nullptr;
  int workers_ = 0;
};

// Never freed: detached workers wait on it until the process ends. A forked child has none of
// those workers, and may have inherited a locked mutex, so it starts over.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

std::atomic<int> thread_count{1};

}  // namespace

void set_num_threads(int count) { thread_count = count; }
int get_num_threads() { return thread_count; }

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  Job job{task, count, static_cast<int>(std::min<int64_t>(thread_count, count)) - 1};
  if (job.vacancies > 0) return pool->run(job);
  job.drain();
}

}  // namespace paddle_moe::cpu
