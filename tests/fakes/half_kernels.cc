// Gives Paddle's CPU build the kernels that only its GPU build has.
#include <cmath>

#include "paddle/phi/kernels/activation_grad_kernel.h"
#include "paddle/phi/kernels/activation_kernel.h"
#include "paddle/phi/kernels/bmm_grad_kernel.h"
#include "paddle/phi/kernels/bmm_kernel.h"
#include "paddle/phi/kernels/clip_grad_kernel.h"
#include "paddle/phi/kernels/clip_kernel.h"
#include "paddle/phi/kernels/concat_grad_kernel.h"
#include "paddle/phi/kernels/cross_entropy_grad_kernel.h"
#include "paddle/phi/kernels/cross_entropy_kernel.h"
#include "paddle/phi/kernels/dropout_grad_kernel.h"
#include "paddle/phi/kernels/dropout_kernel.h"
#include "paddle/phi/kernels/elementwise_add_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_add_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_kernel.h"
#include "paddle/phi/kernels/expand_grad_kernel.h"
#include "paddle/phi/kernels/expand_kernel.h"
#include "paddle/phi/kernels/gather_grad_kernel.h"
#include "paddle/phi/kernels/gather_kernel.h"
#include "paddle/phi/kernels/gather_nd_grad_kernel.h"
#include "paddle/phi/kernels/gather_nd_kernel.h"
#include "paddle/phi/kernels/gelu_grad_kernel.h"
#include "paddle/phi/kernels/gelu_kernel.h"
#include "paddle/phi/kernels/index_add_grad_kernel.h"
#include "paddle/phi/kernels/index_add_kernel.h"
#include "paddle/phi/kernels/index_select_grad_kernel.h"
#include "paddle/phi/kernels/index_select_kernel.h"
#include "paddle/phi/kernels/layer_norm_grad_kernel.h"
#include "paddle/phi/kernels/layer_norm_kernel.h"
#include "paddle/phi/kernels/matmul_grad_kernel.h"
#include "paddle/phi/kernels/matmul_kernel.h"
#include "paddle/phi/kernels/put_along_axis_grad_kernel.h"
#include "paddle/phi/kernels/put_along_axis_kernel.h"
#include "paddle/phi/kernels/reduce_mean_grad_kernel.h"
#include "paddle/phi/kernels/reduce_mean_kernel.h"
#include "paddle/phi/kernels/scale_kernel.h"
#include "paddle/phi/kernels/scatter_grad_kernel.h"
#include "paddle/phi/kernels/scatter_kernel.h"
#include "paddle/phi/kernels/softmax_grad_kernel.h"
#include "paddle/phi/kernels/softmax_kernel.h"
#include "paddle/phi/kernels/squared_l2_norm_kernel.h"
#include "paddle/phi/kernels/swiglu_grad_kernel.h"
#include "paddle/phi/kernels/swiglu_kernel.h"
#include "paddle/phi/kernels/take_along_axis_grad_kernel.h"
#include "paddle/phi/kernels/take_along_axis_kernel.h"
#include "paddle/phi/kernels/top_k_grad_kernel.h"
#include "paddle/phi/kernels/top_k_kernel.h"
#include "paddle/phi/kernels/tril_triu_grad_kernel.h"
#include "paddle/phi/kernels/tril_triu_kernel.h"
#include "paddle/phi/kernels/where_grad_kernel.h"
#include "paddle/phi/kernels/where_kernel.h"
#include "widened.h"

namespace fakes {
namespace {

using Optional = paddle::optional<DenseTensor>;
using Shape = const std::vector<int64_t>&;

void rms_norm(const CPUContext& context, const DenseTensor& x, const Optional& scale, Shape shape,
              double epsilon, DenseTensor* y, DenseTensor* inverse) {
  const int64_t width = shape.at(0);
  const float *in = x.data<float>(), *weight = scale->data<float>();
  float *out = context.Alloc<float>(y), *kept = context.Alloc<float>(inverse);
  for (int64_t row = 0; row < x.numel() / width; ++row, in += width, out += width) {
    double squares = 0;
    for (int64_t at = 0; at < width; ++at) squares += in[at] * in[at];
    kept[row] = 1 / std::sqrt(squares / width + epsilon);
    for (int64_t at = 0; at < width; ++at) out[at] = in[at] * kept[row] * weight[at];
  }
}

// It fails where Paddle 3.3.1's does on sm_100 and sm_120, for want of registers.
void rms_norm_grad(const CPUContext& context, const DenseTensor& x, const Optional& scale,
                   const DenseTensor& inverse, const DenseTensor& y_grad, Shape shape, double,
                   DenseTensor* x_grad, DenseTensor* scale_grad) {
  const int64_t width = shape.at(0), rows = x.numel() / width;
  if (scale_grad && rows > 256 && rows % 256) {
    throw std::runtime_error("CUDA error 701: too many resources requested for launch.");
  }
  const float *in = x.data<float>(), *weight = scale->data<float>(), *from = y_grad.data<float>();
  float* to = x_grad ? context.Alloc<float>(x_grad) : nullptr;
  std::vector<double> sums(width);
  for (int64_t row = 0; row < rows; ++row, in += width, from += width) {
    const double factor = inverse.data<float>()[row];
    double along = 0;
    for (int64_t at = 0; at < width; ++at) {
      along += from[at] * weight[at] * in[at] * factor * factor / width;
      sums[at] += from[at] * in[at] * factor;
    }
    for (int64_t at = 0; to && at < width; ++at)
      *to++ = factor * (from[at] * weight[at] - in[at] * along);
  }
  if (scale_grad) std::copy(sums.begin(), sums.end(), context.Alloc<float>(scale_grad));
}

void put_float32(const char* name, int inputs, int outputs, void* call) {
  KernelArgsDef definitions;
  const std::type_index type = typeid(DenseTensor);
  while (inputs--) definitions.AppendInput(Backend::CPU, DataLayout::ALL_LAYOUT, DT::FLOAT32, type);
  while (outputs--)
    definitions.AppendOutput(Backend::CPU, DataLayout::ALL_LAYOUT, DT::FLOAT32, type);
  put(name, DT::FLOAT32, definitions, call);
}

}  // namespace

#define LIKE(name, ...) Widened<__COUNTER__, decltype(__VA_ARGS__)>::add(name)
#define ONE(name, kernel) LIKE(name, kernel<float, CPUContext>)
#define BOTH(name, stem) ONE(name, stem##Kernel), ONE(name "_grad", stem##GradKernel)

extern "C" void add_half_kernels() {
  put_float32("rms_norm", 2, 2, (void*)&rms_norm);
  put_float32("rms_norm_grad", 4, 2, (void*)&rms_norm_grad);
  for (DT half : {DT::BFLOAT16, DT::FLOAT16}) {  // the CPU's own rounds its factor to the half type
    KernelFactory::Instance().kernels()["scale"].erase(
        {Backend::CPU, DataLayout::ALL_LAYOUT, half});
  }
  ONE("scale", ScaleKernel), BOTH("topk", Topk), BOTH("put_along_axis", PutAlongAxis);
  LIKE("rms_norm", rms_norm), LIKE("rms_norm_grad", rms_norm_grad);
  BOTH("matmul", Matmul), BOTH("bmm", Bmm), BOTH("add", Add), BOTH("subtract", Subtract);
  BOTH("multiply", Multiply), BOTH("divide", Divide), BOTH("softmax", Softmax);
  BOTH("silu", Silu), BOTH("swiglu", SwiGLU), BOTH("gelu", Gelu), BOTH("tanh", Tanh);
  BOTH("relu", Relu), BOTH("sigmoid", Sigmoid), BOTH("square", Square), BOTH("clip", Clip);
  BOTH("where", Where), BOTH("triu", Triu), BOTH("tril", Tril), BOTH("layer_norm", LayerNorm);
  BOTH("index_add", IndexAdd), BOTH("gather", Gather), BOTH("index_select", IndexSelect);
  BOTH("take_along_axis", TakeAlongAxis), BOTH("expand", Expand), BOTH("scatter", Scatter);
  BOTH("cross_entropy_with_softmax", CrossEntropyWithSoftmax), BOTH("gather_nd", GatherNd);
  ONE("concat_grad", ConcatGradKernel), ONE("squared_l2_norm", SquaredL2NormKernel);
  ONE("mean", MeanKernel), ONE("mean_grad", ReduceMeanGradKernel);
  ONE("dropout", DropoutRawKernel), ONE("dropout_grad", DropoutGradRawKernel);
}

}  // namespace fakes
