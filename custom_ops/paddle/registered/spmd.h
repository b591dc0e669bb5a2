// How each registered op shards, in the form that SetInferSpmdFn takes.
#pragma once

#include "paddle/phi/api/ext/op_meta_info.h"

namespace paddle_moe::spmd {

using Inputs = std::vector<paddle::CustomSpmdInferTensorArg>;
using Attributes = std::vector<paddle::CustomSpmdInferAttrArg>;
using phi::distributed::SpmdInfo;

SpmdInfo norm_op(const Inputs& inputs, const Attributes& attributes);
SpmdInfo clip_result_op(const Inputs& inputs, const Attributes& attributes);
SpmdInfo scale_op(const Inputs& inputs, const Attributes& attributes);
SpmdInfo clip_op(const Inputs& inputs, const Attributes& attributes);
SpmdInfo adam_op(const Inputs& inputs, const Attributes& attributes);
SpmdInfo sgd_op(const Inputs& inputs, const Attributes& attributes);

}  // namespace paddle_moe::spmd
