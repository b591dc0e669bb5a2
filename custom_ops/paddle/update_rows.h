// Checks a parameter's tensors against each other, and makes a row of them.
#pragma once

#include "core/update.h"
#include "paddle/tensors.h"

namespace paddle_moe {

// Null where the rule has no use for one.
struct ParameterTensors {
  enum Slot {
    kWeight,
    kGradient,
    kMaster,
    kState,
    kPower = kState + kMaxStates,
    kSlots = kPower + 2
  };
  const phi::DenseTensor* slots[kSlots];
};

constexpr int64_t kNeedsCopies = -1;

// The row's size is 0 if there is nothing to update, and kNeedsCopies if a tensor is not
// contiguous, or is on another device than the weight.
UpdateRow row_of(const ParameterTensors& tensors, UpdateRule rule, const Settings& settings,
                 bool clipped, const Namer& name_of_parameter, size_t position,
                 CommonDevice& device);

}  // namespace paddle_moe
