// Adam, AdamW and SGD as registered ops, one parameter a call: Paddle lets an op write to only one
// list in place. It also crashes on a missing optional input under auto-parallel, so every input is
// required, and `amsgrad` and `multi_precision` say whether two of them are mere placeholders.
#include "paddle/backends.h"
#include "paddle/registered/common.h"
#include "paddle/update_rows.h"

namespace paddle_moe {
namespace {

using paddle::Tensor;

void update(std::initializer_list<const Tensor*> slots, const Tensor& rate, const Tensor& skip_flag,
            UpdateRule rule, const Settings& settings) {
  const Namer name = [](size_t) { return "the parameter"; };
  ParameterTensors tensors{};
  const phi::DenseTensor** slot = tensors.slots;
  for (const Tensor* tensor : slots) *slot++ = tensor ? &require_dense(*tensor, name, 0) : nullptr;
  CommonDevice common;
  const UpdateRow row = row_of(tensors, rule, settings, false, name, 0, common);
  if (row.size == kNeedsCopies)
    throw std::invalid_argument("The tensors of an update must be contiguous, and on one device.");
  const int device = common.value_or(kHost);
  if (row.size == 0) return;
  const StepInputs inputs{scalar_of(rate, device, "The learning rate"), nullptr,
                          flag_of(skip_flag, device)};
  UpdateTable table;
  table.add(row);
  table.finish();
  Backends().on(device).update(table, rule, inputs);
}

void adamw(Tensor& param, const Tensor& grad, const Tensor& rate, Tensor& moment1, Tensor& moment2,
           Tensor& maximum, Tensor& power1, Tensor& power2, Tensor& master, const Tensor& skip_flag,
           bool multi_precision, bool amsgrad, int64_t beta1, int64_t beta2, int64_t epsilon,
           int64_t decay) {
  update({&param, &grad, multi_precision ? &master : nullptr, &moment1, &moment2,
          amsgrad ? &maximum : nullptr, &power1, &power2},
         rate, skip_flag, amsgrad ? UpdateRule::kAmsGrad : UpdateRule::kAdam,
         {1, double_attribute(decay), 0, 0, double_attribute(beta1), double_attribute(beta2),
          double_attribute(epsilon)});
}

void adam(Tensor& param, const Tensor& grad, const Tensor& rate, Tensor& moment1, Tensor& moment2,
          Tensor& maximum, Tensor& power1, Tensor& power2, Tensor& master, const Tensor& skip_flag,
          bool multi_precision, bool amsgrad, int64_t beta1, int64_t beta2, int64_t epsilon) {
  adamw(param, grad, rate, moment1, moment2, maximum, power1, power2, master, skip_flag,
        multi_precision, amsgrad, beta1, beta2, epsilon, 0);
}

void sgd(Tensor& param, const Tensor& grad, const Tensor& rate, Tensor& master,
         const Tensor& skip_flag, bool multi_precision) {
  update({&param, &grad, multi_precision ? &master : nullptr}, rate, skip_flag, UpdateRule::kSgd,
         {1});
}

// Declares the inputs, and an in-place output for each of `written`.
paddle::OpMetaInfoBuilder& declare(paddle::OpMetaInfoBuilder&& op, std::vector<std::string> inputs,
                                   const std::vector<std::string>& written) {
  std::vector<std::string> outputs;
  std::unordered_map<std::string, std::string> in_place;
  for (const std::string& name : written) outputs.push_back(in_place[name] = name + "Out");
  return op.Inputs(std::move(inputs))
      .Outputs(std::move(outputs))
      .SetInplaceMap(std::move(in_place))
      .SetInferShapeFn(scalar_shapes<0>)
      .SetInferDtypeFn(float64_types<0>);
}

paddle::OpMetaInfoBuilder& declare_adam(paddle::OpMetaInfoBuilder&& op, bool with_decay) {
  std::vector<std::string> attributes{"multi_precision: bool", "amsgrad: bool",
                                      "beta1_bits: int64_t", "beta2_bits: int64_t",
                                      "epsilon_bits: int64_t"};
  if (with_decay) attributes.push_back("weight_decay_bits: int64_t");
  return declare(
             std::move(op),
             {"Param", "Grad", "LearningRate", "Moment1", "Moment2", "Moment2Max", "Beta1Pow",
              "Beta2Pow", "MasterParam", "SkipUpdate"},
             {"Param", "Moment1", "Moment2", "Moment2Max", "Beta1Pow", "Beta2Pow", "MasterParam"})
      .Attrs(std::move(attributes)) PM_WITH_RULE(adam_op);
}

// What PD_BUILD_OP expands to, so that the three can share their declarations.
[[maybe_unused]] const bool registered = [] {
  using Op = paddle::OpMetaInfoBuilder;
  declare_adam(Op("paddle_moe_adam", 0), false).SetKernelFn(PD_KERNEL(adam));
  declare_adam(Op("paddle_moe_adamw", 0), true).SetKernelFn(PD_KERNEL(adamw));
  declare(Op("paddle_moe_sgd", 0), {"Param", "Grad", "LearningRate", "MasterParam", "SkipUpdate"},
          {"Param", "MasterParam"})
      .Attrs({"multi_precision: bool"})
      .SetKernelFn(PD_KERNEL(sgd)) PM_WITH_RULE(sgd_op);
  return true;
}();

}  // namespace
}  // namespace paddle_moe
