// The norm, clip result, scale and clip as registered ops, for static programs and auto-parallel.
#include "paddle/workspace.h"

#include "paddle/registered/common.h"

namespace paddle_moe {
namespace {

using paddle::Tensor;

Workspace::Tensors pointers_to(const std::vector<Tensor>& tensors) {
  Workspace::Tensors pointers;
  for (const Tensor& tensor : tensors) pointers.push_back(&tensor);
  return pointers;
}

// A rank whose shards are all empty must still give its result on the device of the others.
int device_of_list(const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) {
    const phi::DenseTensor* dense = as_dense(tensor);
    if (dense && storage_of(*dense) && tensor.is_gpu()) return tensor.place().GetDeviceId();
  }
  return kHost;
}

Order order_of(int order) {
  if (order < 0 || order > 2)
    throw std::invalid_argument("order must be 2, 1, or 0 for the maximum.");
  return static_cast<Order>(order);
}

// Executors run ops on several threads, so each call has a workspace of its own.

std::vector<Tensor> norm(const std::vector<Tensor>& x, bool per_tensor, int order) {
  return {Workspace().norm_power(pointers_to(x), order_of(order), per_tensor, device_of_list(x))};
}

std::vector<Tensor> clip_result(const Tensor& total, int64_t max_norm, int order,
                                bool skip_nonfinite) {
  return {Workspace().clip_result(total,
                                  {double_attribute(max_norm), order_of(order), skip_nonfinite})};
}

void scale(std::vector<Tensor>& x, const Tensor& factor) {
  Workspace().scale(pointers_to(x), 0, &factor);
}

std::vector<Tensor> clip(std::vector<Tensor>& x, int64_t max_norm) {
  return {Workspace().clip_by_global_norm(pointers_to(x), double_attribute(max_norm),
                                          device_of_list(x))};
}

std::vector<Shape> norm_shape(const std::vector<Shape>&,
                              const std::vector<std::vector<Shape>>& lists,
                              const Attributes& attributes) {
  if (!paddle::any_cast<bool>(attributes.at(0))) return {Shape{}};
  return {Shape{lists.empty() ? 1 : static_cast<int64_t>(lists[0].size())}};
}

std::vector<Shape> clip_result_shape(const std::vector<Shape>&,
                                     const std::vector<std::vector<Shape>>&, const Attributes&) {
  return {Shape{sizeof(ClipResult) / sizeof(double)}};
}

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_squared_l2_norm)
    .Inputs({paddle::Vec("X")})
    .Outputs({"Out"})
    .Attrs({"per_tensor: bool", "order: int"})
    .SetKernelFn(PD_KERNEL(paddle_moe::norm))
    .SetInferShapeFn(paddle_moe::norm_shape)
    .SetInferDtypeFn(paddle_moe::float64_types<1>) PM_WITH_RULE(norm_op);

PD_BUILD_OP(paddle_moe_clip_verdict)
    .Inputs({"Total"})
    .Outputs({"Verdict"})
    .Attrs({"max_norm_bits: int64_t", "order: int", "skip_nonfinite: bool"})
    .SetKernelFn(PD_KERNEL(paddle_moe::clip_result))
    .SetInferShapeFn(paddle_moe::clip_result_shape)
    .SetInferDtypeFn(paddle_moe::float64_types<1>) PM_WITH_RULE(clip_result_op);

PD_BUILD_OP(paddle_moe_scale)
    .Inputs({paddle::Vec("X"), "Factor"})
    .Outputs({paddle::Vec("Out")})
    .SetInplaceMap({{paddle::Vec("X"), paddle::Vec("Out")}})
    .SetKernelFn(PD_KERNEL(paddle_moe::scale))
    .SetInferShapeFn(paddle_moe::scalar_shapes<0>)
    .SetInferDtypeFn(paddle_moe::float64_types<0>) PM_WITH_RULE(scale_op);

PD_BUILD_OP(paddle_moe_clip_by_global_norm)
    .Inputs({paddle::Vec("X")})
    .Outputs({paddle::Vec("Out"), "Norm"})
    .Attrs({"max_norm_bits: int64_t"})
    .SetInplaceMap({{paddle::Vec("X"), paddle::Vec("Out")}})
    .SetKernelFn(PD_KERNEL(paddle_moe::clip))
    .SetInferShapeFn(paddle_moe::scalar_shapes<1>)
    .SetInferDtypeFn(paddle_moe::float64_types<1>) PM_WITH_RULE(clip_op);
