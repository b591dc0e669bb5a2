// What the registered ops share.
#pragma once

#include "core/dtype.h"
#include "paddle/phi/api/ext/op_meta_info.h"

#if PADDLE_MOE_WITH_SPMD
#include "paddle/spmd.h"
#define PM_WITH_RULE(rule) .SetInferSpmdFn(paddle_moe::spmd::rule)
#else
#define PM_WITH_RULE(rule)
#endif

namespace paddle_moe {

// Static programs cannot carry a double attribute, so one travels as its 64 bits.
inline double double_attribute(int64_t bits) { return bit_cast<double>(bits); }

}  // namespace paddle_moe
