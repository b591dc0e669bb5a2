// What the registered ops share.
#pragma once

#include "core/dtype.h"
#include "paddle/phi/api/ext/op_meta_info.h"

#if PADDLE_MOE_WITH_SPMD
#include "paddle/registered/spmd.h"
#define PM_WITH_RULE(rule) .SetInferSpmdFn(paddle_moe::spmd::rule)
#else
#define PM_WITH_RULE(rule)
#endif

namespace paddle_moe {

// Static programs cannot carry a double attribute, so one travels as its 64 bits.
inline double double_attribute(int64_t bits) { return bit_cast<double>(bits); }

using Shape = std::vector<int64_t>;
using Attributes = std::vector<paddle::any>;

// Untyped, because PD_INFER_SHAPE crashes on a list of one tensor. In-place outputs are left out.

template <size_t kOutputs>
std::vector<Shape> scalar_shapes(const std::vector<Shape>&, const std::vector<std::vector<Shape>>&,
                                 const Attributes&) {
  return std::vector<Shape>(kOutputs);
}

template <size_t kOutputs>
std::vector<phi::DataType> float64_types(const std::vector<phi::DataType>&,
                                         const std::vector<std::vector<phi::DataType>>&,
                                         const Attributes&) {
  return std::vector<phi::DataType>(kOutputs, phi::DataType::FLOAT64);
}

}  // namespace paddle_moe
