// Shows Paddle's own optimizer rules to Python, as oracles. They are not in its registry.
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/distributed/auto_parallel/inferspmd_utils.h"
#include "paddle/phi/infermeta/spmd_rules/optimizer.h"
#include "paddle/phi/infermeta/spmd_rules/squared_l2_norm.h"

namespace phi::distributed {
namespace {

using Meta = const DistMetaTensor&;

SpmdInfo adamw(Meta param, Meta grad, Meta rate, Meta first, Meta second, Meta maximum, Meta power1,
               Meta power2, Meta master, Meta skip) {
  return AdamwInferSpmdDynamic(param, grad, rate, first, second, maximum, power1, power2, master,
                               skip, 0.9, 0.999, 1e-8, 1, 0, false, false, 1000, true, false, true);
}

SpmdInfo sgd(Meta param, Meta grad, Meta rate, Meta master, Meta) {
  return SgdInferSpmd(param, rate, grad, master, true);
}

PD_REGISTER_SPMD_RULE(oracle_adamw, PD_INFER_SPMD(adamw));
PD_REGISTER_SPMD_RULE(oracle_sgd, PD_INFER_SPMD(sgd));
PD_REGISTER_SPMD_RULE(oracle_squared_l2_norm, PD_INFER_SPMD(SquaredL2NormInferSpmd));

}  // namespace
}  // namespace phi::distributed
