// Reading a step's tensors is nearly all cache misses, along chains of Paddle's small objects. They
// seldom move, so the addresses that one step has touched let the next ask for them all at once.
// These are only ever prefetched, and a stale one does no harm.
#pragma once

#include "paddle/tensors.h"

namespace paddle_moe {

template <int kCapacity>
class PrefetchList {
 public:
  void clear() { count_ = 0; }

  void add(const void* address) {
    if (count_ < kCapacity) addresses_[count_++] = address;
  }

  void add_whole(const phi::DenseTensor& tensor) {
    const auto* start = reinterpret_cast<const char*>(&tensor);
    const auto* holder = reinterpret_cast<const char*>(&storage_of(tensor));
    for (const char* line = start; line < holder; line += 64) add(line);
    add(holder);
    add(storage_of(tensor).get());
  }

  void prefetch() const {
    for (int index = 0; index < count_; ++index) __builtin_prefetch(addresses_[index]);
  }

 private:
  int count_ = 0;
  const void* addresses_[kCapacity];
};

}  // namespace paddle_moe
