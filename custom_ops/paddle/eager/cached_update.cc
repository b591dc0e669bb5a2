#include "paddle/eager/cached_update.h"

namespace paddle_moe {

CachedUpdate::CachedUpdate(const py::object& answer) : answer_(answer) {
  if (answer.is_none()) return;
  py::tuple tensors;
  py::handle watched;
  std::tie(tensors, watched, rate_scale_, l1_, l2_, decays_, clipped_, follows_weight_,
           slice_.begin, slice_.end, matrix) =
      answer.cast<std::tuple<py::tuple, py::handle, double, double, double, bool, bool, bool,
                             int64_t, int64_t, int64_t>>();
  for (size_t slot = 0; slot < std::size(state_); ++slot) {
    if (tensors[slot].is_none()) continue;
    state_[slot].tensor = &require_tensor(tensors[slot], "An optimizer's state");
  }
  if (PyDict_Check(watched.ptr())) watched_ = watched.ptr();
  version_ = version_of(watched_);
}

bool CachedUpdate::StateTensor::holds() const {
  return !tensor || (is_same_object(impl, tensor->impl()) &&
                     is_same_object(storage, storage_of(*dense)) && offset == dense->meta().offset);
}

const UpdateRow* CachedUpdate::row(const paddle::Tensor& weight, const paddle::Tensor& gradient,
                                   UpdateRule rule, const GroupSettings& group, const Namer& name,
                                   size_t position, CommonDevice& device) {
  ParameterTensors tensors{{as_dense(weight), as_dense(gradient)}, slice_, matrix >= 0};
  if (answer_.is_none() || !tensors.slots[0] || !tensors.slots[1]) return nullptr;
  const Settings settings{rate_scale_, decays_ ? group[0] : 0, l1_, l2_, group[1], group[2],
                          group[3]};
  if (device.is(device_) && reuse_row(*tensors.slots[0], *tensors.slots[1])) {
    row_.settings = settings;
    return &row_;
  }

  row_.size = 0;  // not to be reused if what follows fails
  for (size_t slot = 0; slot < std::size(state_); ++slot) {
    StateTensor& state = state_[slot];
    if (!state.tensor) continue;
    state.dense = tensors.slots[ParameterTensors::kMaster + slot] = as_dense(*state.tensor);
    if (!state.dense) return nullptr;
    state.impl = state.tensor->impl();
    state.storage = storage_of(*state.dense);
    state.offset = state.dense->meta().offset;
  }
  row_ = row_of(tensors, rule, settings, clipped_, name, position, device);
  row_.follows_weight &= follows_weight_;
  device_ = device.value_or(kHost);
  return row_.size == kNeedsCopies ? nullptr : &row_;
}

// Takes the new pointers if nothing else has changed. Any doubt is left to row_of.
bool CachedUpdate::reuse_row(const phi::DenseTensor& weight, const phi::DenseTensor& gradient) {
  if (row_.size <= 0) return false;
  for (const StateTensor& state : state_) {
    if (!state.holds()) return false;
  }
  const auto take = [&](const phi::DenseTensor& tensor, WeightSlice slice, DType dtype,
                        char*& data) {
    std::optional<Elements> elements = plain_elements_of(tensor);
    if (!elements || !slice.cut(*elements)) return false;
    data = elements->data;
    return elements->size == row_.size && elements->dtype == dtype && elements->device == device_;
  };
  return take(weight, slice_, row_.weight_type, row_.weight) &&
         take(gradient, {}, row_.gradient_type, row_.gradient);
}

}  // namespace paddle_moe
