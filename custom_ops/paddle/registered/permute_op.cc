// Permutes rows, with a gather in both directions. The backward of Paddle's own gather adds
// atomically, which is slow in bf16 and fp16, and its scatter has no gradient of a gradient.
#include "paddle/phi/api/include/api.h"
#include "paddle/registered/common.h"

namespace paddle_moe {
namespace {

using paddle::Tensor;

std::vector<Tensor> gather(const Tensor& rows, const Tensor& order, const Tensor&) {
  return {paddle::experimental::gather(rows, order, 0)};
}

std::vector<Shape> shapes(const Shape& rows, const Shape&, const Shape&) { return {rows}; }

std::vector<paddle::DataType> types(paddle::DataType rows, paddle::DataType, paddle::DataType) {
  return {rows};
}

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_permute_rows)
    .Inputs({"Rows", "Sources", "Places"})
    .Outputs({"Permuted"})
    .SetKernelFn(PD_KERNEL(paddle_moe::gather))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::types));

PD_BUILD_GRAD_OP(paddle_moe_permute_rows)
    .Inputs({paddle::Grad("Permuted"), "Places", "Sources"})
    .Outputs({paddle::Grad("Rows")})
    .SetKernelFn(PD_KERNEL(paddle_moe::gather))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::types));

PD_BUILD_DOUBLE_GRAD_OP(paddle_moe_permute_rows)
    .Inputs({paddle::Grad(paddle::Grad("Rows")), "Sources", "Places"})
    .Outputs({paddle::Grad(paddle::Grad("Permuted"))})
    .SetKernelFn(PD_KERNEL(paddle_moe::gather));
