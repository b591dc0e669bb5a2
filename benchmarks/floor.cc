// Bare loops with the memory traffic of a clip and of an AdamW step, and next to no arithmetic.
// They have the product's tricks: threads that share out the work as they go, several streams, and
// a second pass that runs backward.
#include <algorithm>
#include <atomic>
#include <cstdint>

#define ARRAY(type, name) type* __restrict name

namespace {

constexpr int64_t kChunk = 32768;
using Line = uint32_t __attribute__((vector_size(32), aligned(4)));
constexpr int64_t kLanes = sizeof(Line) / sizeof(uint32_t);

int threads = 1;

// Calls body(first, count) on each chunk. Backward, it starts on what is still in the cache.
template <class Body>
void for_each_chunk(int64_t count, bool backward, Body body) {
  const int64_t chunks = (count + kChunk - 1) / kChunk;
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads)
  for (int64_t turn = 0; turn < chunks; ++turn) {
    const int64_t first = (backward ? chunks - 1 - turn : turn) * kChunk;
    body(first, std::min(kChunk, count - first));
  }
}

// Goes through a chunk as that many streams side by side, two cache lines of each at a time.
template <class Body>
void for_each_line(uint32_t* data, int64_t size, int streams, Body body) {
  Line* lines = reinterpret_cast<Line*>(data);
  const int64_t stride = size / kLanes / streams / 4 * 4;
  for (int64_t at = 0; at < stride; at += 4) {
    for (int stream = 0; stream < streams; ++stream) {
      for (int next = 0; next < 4; ++next) body(lines[stream * stride + at + next]);
    }
  }
  for (int64_t at = streams * stride; at < size / kLanes; ++at) body(lines[at]);
}

}  // namespace

extern "C" {

void set_threads(int count) { threads = count; }

uint32_t read_all(ARRAY(uint32_t, data), int64_t count, int streams) {
  std::atomic<uint32_t> all = 0;
  for_each_chunk(count, false, [&](int64_t first, int64_t size) {
    Line seen{};
    for_each_line(data + first, size, streams, [&](const Line& line) { seen |= line; });
    uint32_t own = 0;
    for (int lane = 0; lane < kLanes; ++lane) own |= seen[lane];
    if (own & ~all.load(std::memory_order_relaxed)) all |= own;
  });
  return all;
}

void rewrite_all(ARRAY(uint32_t, data), int64_t count, int streams) {
  for_each_chunk(count, true, [=](int64_t first, int64_t size) {
    for_each_line(data + first, size, streams, [](Line& line) { line += 1; });
  });
}

// A step has four or five streams as it is.

void step(ARRAY(const uint32_t, gradient), ARRAY(uint32_t, weight), ARRAY(uint32_t, first),
          ARRAY(uint32_t, second), int64_t count) {
  for_each_chunk(count, true, [=](int64_t start, int64_t size) {
#pragma GCC ivdep
    for (int64_t i = start; i < start + size; ++i)
      weight[i] += (first[i] += gradient[i]) ^ (second[i] -= gradient[i]);
  });
}

void step_with_master(ARRAY(const uint16_t, gradient), ARRAY(uint32_t, master),
                      ARRAY(uint32_t, first), ARRAY(uint32_t, second), ARRAY(uint16_t, weight),
                      int64_t count) {
  for_each_chunk(count, true, [=](int64_t start, int64_t size) {
#pragma GCC ivdep
    for (int64_t i = start; i < start + size; ++i)
      weight[i] = master[i] += (first[i] += gradient[i]) ^ (second[i] -= gradient[i]);
  });
}

// Of arrays that are all 16 bits wide, taken two elements at a time.
void step_with_remainder(ARRAY(const uint32_t, gradient), ARRAY(uint32_t, remainder),
                         ARRAY(uint32_t, first), ARRAY(uint32_t, second), ARRAY(uint32_t, weight),
                         int64_t count) {
  for_each_chunk(count / 2, true, [=](int64_t start, int64_t size) {
#pragma GCC ivdep
    for (int64_t i = start; i < start + size; ++i)
      weight[i] += remainder[i] += (first[i] += gradient[i]) ^ (second[i] -= gradient[i]);
  });
}
}
