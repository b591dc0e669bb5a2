// Which whole tensors the elements of a gradient belong to. A stack of experts has one for each.
#pragma once

#include "core/plan.h"
#include "core/table.h"

namespace paddle_moe {

struct Slots {
  int64_t first = kNoSlot;
  int64_t size = 0;   // of each expert, or 0 if it is no stack
  int64_t begin = 0;  // where in the stack this gradient begins, which ZeRO may have sliced
  int64_t last = 0;   // expert, with whom any padding behind the stack goes

  // Calls body(chunk, slot) for the parts of a chunk.
  template <class Body>
  PM_INLINE void for_each_part(Chunk chunk, Body body) const {
    for (int64_t left = chunk.count; left > 0; chunk.begin += chunk.count, left -= chunk.count) {
      chunk.count = static_cast<int>(count_from(chunk.begin, left));
      body(chunk, at(chunk.begin));
    }
  }

  PM_INLINE int64_t at(int64_t element) const {
    const int64_t expert = size ? (begin + element) / size : 0;
    return first + (expert < last ? expert : last);
  }

  // How many elements are in one slot from this one on.
  PM_INLINE int64_t count_from(int64_t element, int64_t most) const {
    const int64_t count = at(element) < first + last ? size - (begin + element) % size : most;
    return count < most ? count : most;
  }

  bool operator==(const Slots& other) const {
    return first == other.first && size == other.size && begin == other.begin && last == other.last;
  }
};

}  // namespace paddle_moe
