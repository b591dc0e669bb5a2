// Cuts rows into fixed chunks. The cut depends on sizes alone, never on addresses or on the number
// of threads, which is what makes a sum over chunks give the same bits every time.
#pragma once

#include <vector>

#include "core/dtype.h"

namespace paddle_moe {

constexpr int64_t kChunkSize = 32768;

// Elements [begin, begin + count) of a row.
struct Chunk {
  int64_t row;
  int64_t begin;
  int count;
};

// Rows and their chunks as a kernel sees them, in host or in device memory.
template <class RowType>
struct Chunks {
  const RowType* rows;
  const int64_t* first_chunk;  // one for each row, and the total
  int64_t row_count;
  int64_t count;

  PM_INLINE int64_t row_of(int64_t chunk) const {
    int64_t low = 0, high = row_count;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (first_chunk[middle] <= chunk ? low : high) = middle;
    }
    return low;
  }

  PM_INLINE Chunk at(int64_t chunk, int64_t row) const {
    const int64_t begin = (chunk - first_chunk[row]) * kChunkSize;
    const int64_t left = rows[row].size - begin;
    return {row, begin, static_cast<int>(left < kChunkSize ? left : kChunkSize)};
  }

  PM_INLINE Chunk at(int64_t chunk) const { return at(chunk, row_of(chunk)); }
};

template <class RowType>
class Plan {
 public:
  std::vector<RowType> rows;  // none of them empty
  std::vector<int64_t> first_chunk{0};
  // Runs of chunks with about the same number of elements: what a CPU thread takes at a time.
  std::vector<int64_t> first_chunk_of_task{0};
  uint64_t revision = 0;  // tells a copy on a device that it is out of date

  // To be called after changing `rows`.
  void cut() {
    ++revision;
    first_chunk.assign(1, 0);
    first_chunk_of_task.assign(1, 0);
    int64_t chunk = 0, load = 0;
    for (const RowType& row : rows) {
      for (int64_t left = row.size; left > 0; left -= kChunkSize) {
        ++chunk;
        load += (left < kChunkSize ? left : kChunkSize) + kChunkOverhead;
        if (load < kTaskSize) continue;
        first_chunk_of_task.push_back(chunk);
        load = 0;
      }
      first_chunk.push_back(chunk);
    }
    if (load > 0) first_chunk_of_task.push_back(chunk);
  }

  Chunks<RowType> chunks() const {
    return {rows.data(), first_chunk.data(), static_cast<int64_t>(rows.size()), first_chunk.back()};
  }

 private:
  static constexpr int64_t kTaskSize = 4 * kChunkSize;
  static constexpr int64_t kChunkOverhead = 256;  // starting a chunk costs about this many elements
};

}  // namespace paddle_moe
