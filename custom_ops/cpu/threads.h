// A small thread pool. OpenMP's would hang in the child of a fork, as data loaders make them.
#pragma once

#include <cstdint>
#include <functional>

namespace paddle_moe::cpu {

void set_num_threads(int count);
int get_num_threads();

// Runs task(0) to task(count - 1), each once, on this thread and on idle workers, with subnormal
// numbers enabled on all of them. `task` must not throw.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

}  // namespace paddle_moe::cpu
