// Gives a result that was computed outside autograd a backward in Python: see ops.with_backward.
//
// A PyLayer crashes in a second backward under retain_graph. A registered op keeps its tensors as
// Paddle's own operators do, so recomputation and the check for in-place changes also apply.
#include "paddle/compat/python.h"
#include "paddle/phi/core/enforce.h"
#include "paddle/registered/common.h"

namespace paddle_moe {
namespace {

using paddle::Tensor;
using Tensors = std::vector<Tensor>;

// Any other exception that leaves Paddle's backward aborts the process.
[[noreturn]] void fail(const char* message) {
  PADDLE_THROW(phi::errors::PreconditionNotMet("%s", message));
}

Tensors forward(const Tensors&, const Tensors&, const Tensor& result, int64_t) { return {result}; }

Tensors backward(const Tensors& kept, const Tensor& of_output, int64_t function) {
  const py::gil_scoped_acquire gil;  // which Paddle's backward has released
  try {
    py::list arguments;
    arguments.append(to_python(of_output));
    for (const Tensor& each : kept) arguments.append(to_python(each));
    const py::object call =
        py::module_::import("paddle_moe.ops").attr("BACKWARDS")[py::int_(function)];
    Tensors gradients;
    for (const py::handle each : py::list(call(*arguments)))
      gradients.push_back(require_tensor(each, "A gradient"));
    return gradients;
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

// Without it, Paddle would take the gradients for constants.
Tensors refuse(const Tensors&) {
  fail("The experts' kernels have no gradient of their gradient. Run the layer in float32.");
}

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_with_backward)
    .Inputs({paddle::Vec("Inputs"), paddle::Vec("Kept"), "Result"})
    .Outputs({"Output"})
    .Attrs({"function: int64_t"})
    .SetKernelFn(PD_KERNEL(paddle_moe::forward));

PD_BUILD_GRAD_OP(paddle_moe_with_backward)
    .Inputs({paddle::Vec("Kept"), paddle::Grad("Output")})
    .Outputs({paddle::Grad(paddle::Vec("Inputs"))})
    .Attrs({"function: int64_t"})
    .SetKernelFn(PD_KERNEL(paddle_moe::backward));

PD_BUILD_DOUBLE_GRAD_OP(paddle_moe_with_backward)
    .Inputs({paddle::Grad(paddle::Grad(paddle::Vec("Inputs")))})
    .Outputs({paddle::Grad(paddle::Grad("Output"))})
    .SetKernelFn(PD_KERNEL(paddle_moe::refuse));
