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

py::list to_list(const Tensors& tensors) {
  py::list list;
  for (const Tensor& each : tensors) list.append(each.initialized() ? to_python(each) : py::none());
  return list;
}

// Calls a method of an object in ops.BACKWARDS with lists of tensors, and gives those it returns.
template <typename... Lists>
Tensors call(int64_t index, const char* method, const Lists&... lists) {
  const py::gil_scoped_acquire gil;  // which Paddle's backward has released
  try {
    const py::object owner =
        py::module_::import("paddle_moe.ops").attr("BACKWARDS")[py::int_(index)];
    Tensors gradients;
    for (const py::handle each : py::list(owner.attr(method)(to_list(lists)...)))
      gradients.push_back(require_tensor(each, "A gradient"));
    return gradients;
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

Tensors forward(const Tensors&, const Tensors&, const Tensor& result, int64_t) { return {result}; }

Tensors backward(const Tensors& inputs, const Tensors& kept, const Tensor& of_output,
                 int64_t index) {
  return call(index, "first", inputs, kept, Tensors{of_output});
}

Tensors double_backward(const Tensors& inputs, const Tensors& kept, const Tensor& of_output,
                        const Tensors& of_gradients, int64_t index) {
  return call(index, "second", inputs, kept, Tensors{of_output}, of_gradients);
}

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_with_backward)
    .Inputs({paddle::Vec("Inputs"), paddle::Vec("Kept"), "Result"})
    .Outputs({"Output"})
    .Attrs({"index: int64_t"})
    .SetKernelFn(PD_KERNEL(paddle_moe::forward));

PD_BUILD_GRAD_OP(paddle_moe_with_backward)
    .Inputs({paddle::Vec("Inputs"), paddle::Vec("Kept"), paddle::Grad("Output")})
    .Outputs({paddle::Grad(paddle::Vec("Inputs"))})
    .Attrs({"index: int64_t"})
    .SetKernelFn(PD_KERNEL(paddle_moe::backward));

PD_BUILD_DOUBLE_GRAD_OP(paddle_moe_with_backward)
    .Inputs({paddle::Vec("Inputs"), paddle::Vec("Kept"), paddle::Grad("Output"),
             paddle::Grad(paddle::Grad(paddle::Vec("Inputs")))})
    .Outputs({paddle::Grad(paddle::Vec("Inputs")), paddle::Grad(paddle::Grad("Output"))})
    .Attrs({"index: int64_t"})
    .SetKernelFn(PD_KERNEL(paddle_moe::double_backward));
