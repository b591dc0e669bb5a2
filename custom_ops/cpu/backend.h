#pragma once

#include <memory>

#include "core/backend.h"

namespace paddle_moe::cpu {

std::unique_ptr<Backend> make_backend();

}  // namespace paddle_moe::cpu
