// What an optimizer has said about one parameter, and the row that follows from it.
#pragma once

#include <array>

#include "paddle/compat/python.h"
#include "paddle/update_rows.h"

namespace paddle_moe {

// The decay, and then beta1, beta2 and epsilon or what Muon has in their place (see Settings).
using GroupSettings = std::array<double, 4>;

class CachedUpdate {
 public:
  // From the ParamOptions of paddle_moe/optimizer/step_inputs.py, or None.
  explicit CachedUpdate(const py::object& answer);
  // The first call notes the parameter's dtype, on which it depends whether it has a master weight.
  bool is_stale(PyObject* parameter) {
    const paddle::Tensor* weight = as_tensor(parameter);
    const paddle::DataType dtype =
        weight && weight->defined() ? weight->dtype() : paddle::DataType::UNDEFINED;
    if (!dtype_) dtype_ = dtype;
    return dtype != *dtype_ || (watched_ && version_of(watched_) != version_);
  }

  // Null if the parameter cannot be updated where it lies.
  const UpdateRow* row(const paddle::Tensor& weight, const paddle::Tensor& gradient,
                       UpdateRule rule, const GroupSettings& group, const Namer& name,
                       size_t position, CommonDevice& device);

  // After `row` has given one.
  template <class PrefetchList>
  void add_to(PrefetchList& prefetches, const paddle::Tensor& weight,
              const paddle::Tensor& gradient) const {
    prefetches.add(watched_);
    prefetches.add_whole(static_cast<const phi::DenseTensor&>(*weight.impl()));
    prefetches.add_whole(static_cast<const phi::DenseTensor&>(*gradient.impl()));
    for (const StateTensor& state : state_) {
      if (!state.tensor) continue;
      prefetches.add(state.tensor);
      prefetches.add(&state.dense->meta().offset);
      prefetches.add(&storage_of(*state.dense));
    }
  }

  uint64_t last_load = 0;
  int64_t matrix = -1;  // its number among the parameters that Muon takes

 private:
  // Tells, from three cache lines, that a state tensor has the storage that it had. The pointers
  // are weak, so they keep no memory alive, but no newer object can be mistaken for theirs.
  struct StateTensor {
    const paddle::Tensor* tensor = nullptr;
    const phi::DenseTensor* dense = nullptr;
    std::weak_ptr<phi::TensorBase> impl;
    std::weak_ptr<phi::Allocation> storage;
    size_t offset = 0;

    bool holds() const;
  };

  bool reuse_row(const phi::DenseTensor& weight, const phi::DenseTensor& gradient);

  py::object answer_;  // keeps the state tensors and the watched dict
  PyObject* watched_ = nullptr;
  uint64_t version_ = 0;
  std::optional<paddle::DataType> dtype_;
  double rate_scale_ = 1, l1_ = 0, l2_ = 0;
  bool decays_ = false, clipped_ = false, follows_weight_ = false;
  WeightSlice slice_;
  int device_ = kHost;
  UpdateRow row_{};
  StateTensor state_[ParameterTensors::kSlots - ParameterTensors::kMaster];
};

}  // namespace paddle_moe
