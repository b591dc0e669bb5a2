#include "paddle/workspace.h"

namespace paddle_moe {

void Workspace::begin() {
  table_.begin();
  common_ = {};
  added_ = 0;
  positions_.clear();
  first_float64_.clear();
}

Elements Workspace::take(const phi::DenseTensor& tensor, const Namer& name) {
  const size_t position = added_++;
  const Elements elements = elements_of(tensor, name, position);
  if (elements.size > 0) common_.include(elements.device, name, position);
  if (elements.dtype == DType::kFloat64 && first_float64_.empty()) first_float64_ = name(position);
  return elements;
}

void Workspace::add(const phi::DenseTensor& tensor, ParamClipInfo clip_info, const Namer& name) {
  const Elements elements = take(tensor, name);
  positions_.push_back(added_ - 1);
  if (elements.contiguous)
    return table_.add(elements.data, elements.size, elements.dtype, clip_info);
  table_.add(region_of(tensor, elements, name, added_ - 1), elements.dtype, clip_info);
}

void Workspace::add(const phi::DenseTensor& tensor, ParamClipInfo clip_info, const Slots& slots,
                    const Namer& name) {
  clip_info.slot = static_cast<int32_t>(slots.first);
  if (slots.size == 0) return add(tensor, clip_info, name);
  const Elements elements = take(tensor, name);
  const phi::DenseTensorMeta& meta = tensor.meta();
  const int width = size_of(elements.dtype);
  if (!elements.contiguous) {
    region_of(tensor, elements, name, added_ - 1);  // which checks it
    if (meta.dims[0] != slots.last + 1 || meta.dims[0] * slots.size != elements.size)
      throw std::invalid_argument(name(added_ - 1) + " is strided, and not of its stack's shape.");
  }
  for (int64_t begin = 0, count = 0; begin < elements.size; begin += count) {
    count = slots.count_from(begin, elements.size - begin);
    clip_info.slot = static_cast<int32_t>(slots.at(begin));
    positions_.push_back(added_ - 1);
    if (elements.contiguous) {
      table_.add(elements.data + begin * width, count, elements.dtype, clip_info);
    } else {
      char* data = elements.data + begin / count * meta.strides[0] * width;
      table_.add(Region::of(data, width, meta.dims.size() - 1, meta.dims.Get() + 1,
                            meta.strides.Get() + 1),
                 elements.dtype, clip_info);
    }
  }
}

void Workspace::finish(int subtotals, Access access, int device_if_empty, const Namer& name) {
  table_.finish(subtotals, access != Access::kReadEach);
  if (access == Access::kWrite && table_.overlap()) {
    const size_t first = positions_[table_.overlap()->first];
    const size_t second = positions_[table_.overlap()->second];
    throw std::invalid_argument(name(first) + " shares some of its elements with " +
                                (first == second ? "itself" : name(second)) +
                                ", which would be scaled twice. Pass each element once.");
  }
  backends_.on(common_.value_or(device_if_empty));  // throws for a GPU in a CPU-only build
  device_ = common_.value_or(device_if_empty);
}

paddle::Tensor Workspace::measure(MeasureOptions options, const Appendix& appendix) {
  if (appendix.is_exact && !first_float64_.empty()) {
    throw WrongType(first_float64_ +
                    " has dtype float64, whose squares are not exact in float64. Leave out "
                    "exact=True, or use float32.");
  }
  const paddle::Tensor totals = new_float64({subtotals() + appendix.length()}, device_);
  if (subtotals() == 0) return totals;
  double *first = doubles_of(totals), *digits = first + subtotals();
  appendix.is_exact ? backend().measure_exactly(table_, options, first, {digits, appendix.counted})
                    : backend().measure(table_, options, first);
  if (appendix.slots >= 0) {
    backend().total_slots(
        table_, options.order,
        {digits + appendix.digits(), appendix.slots, appendix.counted, appendix.flag});
  }
  return totals;
}

paddle::Tensor Workspace::replica_checksum(const paddle::Tensor& totals, Order order, int slot,
                                           double start) {
  const auto count = static_cast<int64_t>(table_.plan().rows.size());
  paddle::Tensor rows = new_float64({2 * count}, device_);
  backend().replica_checksum(
      table_, order, {start, doubles_of(totals) + slot, count ? doubles_of(rows) : nullptr});
  return rows;
}

paddle::Tensor Workspace::decide(Totals totals, ClipRule rule, bool then_scale) {
  paddle::Tensor clip_result = new_float64({sizeof(ClipResult) / sizeof(double)}, device_);
  backend().decide(table_, totals, rule, then_scale,
                   reinterpret_cast<ClipResult*>(doubles_of(clip_result)));
  return clip_result;
}

paddle::Tensor Workspace::decide(Totals totals, const Decider& decider, bool then_scale) {
  paddle::Tensor decision = new_float64({sizeof(Decision) / sizeof(double)}, device_);
  backend().decide(table_, totals, decider, then_scale,
                   reinterpret_cast<Decision*>(doubles_of(decision)));
  return decision;
}

void Workspace::load_list(const Tensors& tensors, int subtotals, Access access,
                          int device_if_empty) {
  const Namer name = [](size_t position) { return "tensors[" + std::to_string(position) + "]"; };
  begin();
  for (const paddle::Tensor* tensor : tensors) {
    const auto position = static_cast<int32_t>(added_);
    const ParamClipInfo clip_info{access == Access::kReadEach ? position : 0, position, true};
    add(require_dense(*tensor, name, position), clip_info, name);
  }
  finish(subtotals, access, device_if_empty, name);
}

paddle::Tensor Workspace::norm_power(const Tensors& tensors, Order order, bool per_tensor,
                                     int device_if_empty, bool is_exact) {
  const int subtotals = per_tensor ? static_cast<int>(tensors.size()) : 1;
  load_list(tensors, subtotals, per_tensor ? Access::kReadEach : Access::kRead, device_if_empty);
  const paddle::Tensor totals = measure({order, true}, {is_exact});
  return per_tensor ? totals : first_element(totals);
}

void Workspace::scale(const Tensors& tensors, double factor, const paddle::Tensor* factor_tensor) {
  load_list(tensors, 1, Access::kWrite, kHost);
  if (table_.plan().rows.empty()) return;
  backend().scale(table_,
                  factor_tensor ? scalar_of(*factor_tensor, device_, "factor") : Scalar{factor});
}

paddle::Tensor Workspace::clip_by_global_norm(const Tensors& tensors, double max_norm,
                                              int device_if_empty) {
  if (!(max_norm >= 0)) {
    throw std::invalid_argument("max_norm is " + std::to_string(max_norm) +
                                ". It must be 0 or more.");
  }
  load_list(tensors, 1, Access::kWrite, device_if_empty);
  const paddle::Tensor total = measure({Order::kL2, false});
  return first_element(
      decide({doubles_of(total), 1, false}, ClipRule{max_norm, Order::kL2, true}, true));
}

paddle::Tensor Workspace::clip_result(const paddle::Tensor& total, ClipRule rule) {
  const Namer name = [](size_t) { return "The total"; };
  const Elements elements = elements_of(require_dense(total, name, 0), name, 0);
  if (elements.size != 1 || elements.dtype != DType::kFloat64) {
    throw WrongType("The total must be a float64 tensor of one element.");
  }
  load_list({}, 0, Access::kRead, elements.device);
  return decide({doubles_of(total), 1, false}, rule, false);
}

}  // namespace paddle_moe
