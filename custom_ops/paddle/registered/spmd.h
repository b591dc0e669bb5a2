// The SPMD rules, which say how each registered op shards, in the form that SetInferSpmdFn takes.
// Paddle's core.get_phi_spmd_rule also knows each rule, by the name of its op.
//
// When a rule reshards an in-place input, Paddle updates a copy, so a caller must use the op's
// outputs. In eager mode, paddle_moe.ops and the optimizers never depend on that.
#pragma once

#include "paddle/phi/api/ext/op_meta_info.h"

namespace paddle_moe::spmd {

using Inputs = std::vector<paddle::CustomSpmdInferTensorArg>;
using Attributes = std::vector<paddle::CustomSpmdInferAttrArg>;
using phi::distributed::SpmdInfo;

// paddle_moe_squared_l2_norm(list, per_tensor). The result is partial over the mesh axes that shard
// any input. An input that is replicated on such an axis is made partial, so that it counts once.
// An axis on which an input arrives partial is gathered.
SpmdInfo norm_op(const Inputs& inputs, const Attributes& attributes);

// paddle_moe_clip_verdict(total). The total and the result are replicated.
SpmdInfo clip_result_op(const Inputs& inputs, const Attributes& attributes);

// paddle_moe_scale(list, factor). The list stays as it is, even if it is partial. The factor is
// replicated.
SpmdInfo scale_op(const Inputs& inputs, const Attributes& attributes);

// paddle_moe_clip_by_global_norm(list). All tensors are replicated, since a kernel cannot
// communicate between its two passes.
SpmdInfo clip_op(const Inputs& inputs, const Attributes& attributes);

// paddle_moe_adam and paddle_moe_adamw(param, grad, learning rate, moment1, moment2, moment2_max,
// beta1_pow, beta2_pow, master weight, skip flag). The arrays get one merged placement, and a
// partial gradient is reduced. The learning rate and the powers keep their placements. The flag,
// which is 0-d or 1-d, is replicated on the parameter's mesh.
//
// In the merge, a dimension keeps a mesh axis if all tensors that shard it agree, and otherwise has
// none. If two dimensions claim one axis, the earlier input wins, so the parameter stays put.
// Tensors of different rank are an error.
//
// The tests compare the rules with Paddle's own, over all placements of 1-D and 2-D tensors on 1-D
// and 2-D meshes. They differ on purpose in three cases:
// - Where a dimension is sharded on different axes, Paddle may raise, and we drop the axis.
// - For a parameter at [0, -1] and moments at [-1, 0], Paddle gives [0, 0], which is no valid
//   placement. We give [0, -1].
// - SGD's master weight takes part in our merge, and Paddle does not compare it.
SpmdInfo adam_op(const Inputs& inputs, const Attributes& attributes);

// paddle_moe_sgd(param, grad, learning rate, master weight, skip flag). The rule is that of Adam.
SpmdInfo sgd_op(const Inputs& inputs, const Attributes& attributes);

}  // namespace paddle_moe::spmd
