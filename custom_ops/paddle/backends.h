#pragma once

#include <map>
#include <memory>

#include "core/backend.h"

namespace paddle_moe {

// A backend for each device, made on first use. Those for GPUs use Paddle's stream and allocator.
class Backends {
 public:
  Backend& on(int device);

 private:
  std::map<int, std::unique_ptr<Backend>> backends_;
};

}  // namespace paddle_moe
