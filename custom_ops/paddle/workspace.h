// The norm, scale and clip of Paddle tensors. Eager calls and registered ops both come here.
#pragma once

#include <vector>

#include "paddle/backends.h"
#include "paddle/tensors.h"

namespace paddle_moe {

enum class Access {
  kReadEach,  // every listed tensor stands for itself
  kRead,      // a tensor listed twice counts once
  kWrite,     // the same, and tensors that share only some elements are an error
};

// What follows the subtotals' totals. clip/result.py has the same order.
struct Appendix {
  bool is_exact = false;
  int counted = 0;     // subtotals, of which an exact norm gives the digits
  int64_t slots = -1;  // unless negative, there is a flag and then a total for each
  bool flag = false;

  int64_t digits() const { return is_exact ? counted * kDigits : 0; }
  int64_t length() const { return digits() + slots + 1; }
};

// A table with the backend that runs it. Keep one between calls to reuse its plan.
class Workspace {
 public:
  // These check every tensor, so that no pass fails on one. Tensors must outlive the passes.
  void begin();
  void add(const phi::DenseTensor& tensor, ParamClipInfo clip_info, const Namer& name);
  // A row for each expert of a stack.
  void add(const phi::DenseTensor& tensor, ParamClipInfo clip_info, const Slots& slots,
           const Namer& name);
  void finish(int subtotals, Access access, int device_if_empty, const Namer& name);

  paddle::Tensor measure(MeasureOptions options, const Appendix& appendix = {});
  // Adds the replica checksum to `totals` at `slot`, and gives each row's total and tag.
  paddle::Tensor replica_checksum(const paddle::Tensor& totals, Order order, int slot,
                                  double start);
  paddle::Tensor decide(Totals totals, ClipRule rule, bool then_scale);  // gives the ClipResult
  paddle::Tensor decide(Totals totals, const Decider& decider, bool then_scale);  // the Decision
  int subtotals() const { return table_.subtotals(); }
  int device() const { return device_; }

  // The operators.
  using Tensors = std::vector<const paddle::Tensor*>;
  paddle::Tensor norm_power(const Tensors& tensors, Order order, bool per_tensor,
                            int device_if_empty, bool is_exact = false);
  void scale(const Tensors& tensors, double factor, const paddle::Tensor* factor_tensor);
  paddle::Tensor clip_by_global_norm(const Tensors& tensors, double max_norm, int device_if_empty);
  paddle::Tensor clip_result(const paddle::Tensor& total, ClipRule rule);

 private:
  Backend& backend() { return backends_.on(device_); }
  Elements take(const phi::DenseTensor& tensor, const Namer& name);
  void load_list(const Tensors& tensors, int subtotals, Access access, int device_if_empty);

  Table table_;
  Backends backends_;
  CommonDevice common_;
  size_t added_ = 0;
  std::vector<size_t> positions_;  // of the rows' tensors
  std::string first_float64_;      // its name
  int device_ = kHost;
};

}  // namespace paddle_moe
