// Checks a parameter's tensors against each other, and makes a row of them.
#pragma once

#include "core/update.h"
#include "paddle/tensors.h"

namespace paddle_moe {

// The elements of a weight that its gradient and its state are for.
struct WeightSlice {
  int64_t begin = 0, end = 0;  // both 0 for all

  // False if they are not all there.
  bool cut(Elements& weight) const {
    if (end == 0) return true;
    if (!weight.contiguous || begin < 0 || begin >= end || end > weight.size) return false;
    weight.data += begin * size_of(weight.dtype);
    weight.size = end - begin;
    return true;
  }
};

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
  WeightSlice slice{};
  bool is_matrix = false;
};

constexpr int64_t kNeedsCopies = -1;

// The row's size is 0 if there is nothing to update, and kNeedsCopies if a tensor is not
// contiguous, or is on another device than the weight.
UpdateRow row_of(const ParameterTensors& tensors, UpdateRule rule, const Settings& settings,
                 bool clipped, const Namer& name_of_parameter, size_t position,
                 CommonDevice& device);

}  // namespace paddle_moe
