#include "paddle/registered/spmd.h"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "core/norm.h"
#include "paddle/phi/core/distributed/auto_parallel/inferspmd_utils.h"

namespace paddle_moe::spmd {
namespace {

using Meta = phi::distributed::DistMetaTensor;
using Placement = phi::distributed::TensorDistAttr;
using Mesh = phi::distributed::ProcessMesh;
using Mapping = std::vector<int64_t>;  // the mesh axis of each tensor dimension, or -1

bool is_absent(const Meta& tensor) { return tensor.dist_attr().process_mesh().empty(); }
const Mesh& mesh_of(const Meta& tensor) { return tensor.dist_attr().process_mesh(); }
Mapping mapping_of(const Meta& tensor) { return tensor.dist_attr().dims_mapping(); }

Placement placed(const Mesh& mesh, const Mapping& mapping) {
  Placement placement(Mapping(mapping.size(), 1));
  placement.set_process_mesh(mesh);
  placement.set_dims_mapping(mapping);
  return placement;
}

Placement replicated(const Mesh& mesh, const Meta& tensor) {
  return is_absent(tensor) ? Placement() : placed(mesh, Mapping(tensor.dims().size(), -1));
}

const Mesh& common_mesh(const std::vector<Meta>& tensors) {
  if (tensors.empty()) throw std::invalid_argument("The list of tensors is empty.");
  for (const Meta& tensor : tensors) {
    if (mesh_of(tensor) == mesh_of(tensors[0])) continue;
    throw std::invalid_argument("The tensors lie on different meshes, " +
                                mesh_of(tensors[0]).to_string() + " and " +
                                mesh_of(tensor).to_string() + ". Make one call for each mesh.");
  }
  return mesh_of(tensors[0]);
}

// The one placement of tensors that are updated element by element. The first is the parameter.
Placement merge(std::initializer_list<std::pair<const char*, const Meta*>> tensors) {
  const Meta& parameter = *tensors.begin()->second;
  const size_t rank = parameter.dims().size();
  std::vector<Mapping> mappings;
  for (const auto& [name, tensor] : tensors) {
    if (is_absent(*tensor)) continue;
    mappings.push_back(mapping_of(*tensor));
    if (static_cast<size_t>(tensor->dims().size()) == rank && mappings.back().size() == rank)
      continue;
    throw std::invalid_argument(
        std::string(name) + " has rank " + std::to_string(tensor->dims().size()) +
        " and a dims_mapping of " + std::to_string(mappings.back().size()) +
        ", but the parameter has rank " + std::to_string(rank) + ". They must match.");
  }
  const auto all_agree = [&](size_t dimension, int64_t axis) {
    return std::all_of(mappings.begin(), mappings.end(), [&](const Mapping& mapping) {
      return mapping[dimension] == -1 || mapping[dimension] == axis;
    });
  };
  // Where two dimensions claim one mesh axis the earlier tensor wins, so the parameter stays put.
  Mapping merged(rank, -1);
  for (const Mapping& mapping : mappings) {
    for (size_t dimension = 0; dimension < rank; ++dimension) {
      const int64_t axis = mapping[dimension];
      const bool is_free = std::find(merged.begin(), merged.end(), axis) == merged.end();
      if (axis != -1 && is_free && all_agree(dimension, axis)) merged[dimension] = axis;
    }
  }
  return placed(mesh_of(parameter), merged);
}

Placement skip_flag_beside(const Meta& parameter, const Meta& flag) {
  if (!is_absent(flag) && flag.dims().size() > 1) {
    throw std::invalid_argument("The skip flag has rank " + std::to_string(flag.dims().size()) +
                                ". It must have rank 0 or 1.");
  }
  return replicated(mesh_of(parameter), flag);
}

SpmdInfo adam(const Meta& param, const Meta& grad, const Meta& rate, const Meta& moment1,
              const Meta& moment2, const Meta& maximum, const Meta& power1, const Meta& power2,
              const Meta& master, const Meta& skip_flag) {
  const Placement all = merge({{"The parameter", &param},
                               {"The gradient", &grad},
                               {"moment1", &moment1},
                               {"moment2", &moment2},
                               {"moment2_max", &maximum},
                               {"The master weight", &master}});
  const Placement of_maximum = is_absent(maximum) ? Placement() : all;
  const Placement of_master = is_absent(master) ? Placement() : all;
  return {{all, all, rate.dist_attr(), all, all, of_maximum, power1.dist_attr(), power2.dist_attr(),
           of_master, skip_flag_beside(param, skip_flag)},
          {all, all, all, of_maximum, power1.dist_attr(), power2.dist_attr(), of_master}};
}

SpmdInfo sgd(const Meta& param, const Meta& grad, const Meta& rate, const Meta& master,
             const Meta& skip_flag) {
  const Placement all =
      merge({{"The parameter", &param}, {"The gradient", &grad}, {"The master weight", &master}});
  const Placement of_master = is_absent(master) ? Placement() : all;
  return {{all, all, rate.dist_attr(), of_master, skip_flag_beside(param, skip_flag)},
          {all, of_master}};
}

// A tensor that is replicated on an axis that shards another is made partial there: one rank keeps
// it and the rest get zeros, so it counts once. A tensor that arrives partial must be reduced
// instead, and would look the same to Paddle, so such an axis is gathered for the whole list.
SpmdInfo norm(const std::vector<Meta>& tensors, bool per_tensor, int order) {
  const Mesh& mesh = common_mesh(tensors);
  std::set<int64_t> summed;
  for (const Meta& tensor : tensors) {
    for (const int64_t axis : mapping_of(tensor)) summed.insert(axis);
  }
  summed.erase(-1);
  for (const Meta& tensor : tensors) {
    for (const int64_t axis : tensor.dist_attr().partial_dims()) summed.erase(axis);
  }
  std::vector<Placement> inputs;
  for (const Meta& tensor : tensors) {
    Mapping mapping = mapping_of(tensor);
    std::set<int64_t> copies = summed;
    for (int64_t& axis : mapping) axis = copies.erase(axis) ? axis : -1;
    inputs.push_back(placed(mesh, mapping));
    inputs.back().set_partial_status(Mapping(copies.begin(), copies.end()));
  }
  Placement output = placed(mesh, Mapping(per_tensor, -1));
  const bool largest = static_cast<Order>(order) == Order::kMax;
  output.set_partial_status(Mapping(summed.begin(), summed.end()),
                            largest ? phi::ReduceType::kRedMax : phi::ReduceType::kRedSum);
  return {{inputs}, {output}};
}

SpmdInfo squared_l2_norm(const std::vector<Meta>& tensors, bool per_tensor) {
  return norm(tensors, per_tensor, static_cast<int>(Order::kL2));
}

// Static programs want a list's outputs one by one.
SpmdInfo in_place(const std::vector<Placement>& placements) {
  return {{placements}, {placements.begin(), placements.end()}};
}

// Scaling is linear, so even a partial tensor stays as it is.
SpmdInfo scale(const std::vector<Meta>& tensors, const Meta& factor) {
  std::vector<Placement> placements;
  for (const Meta& tensor : tensors) placements.push_back(tensor.dist_attr());
  SpmdInfo info = in_place(placements);
  info.first.push_back(replicated(common_mesh(tensors), factor));
  return info;
}

// A kernel cannot communicate between its two passes, so it needs whole tensors.
SpmdInfo clip(const std::vector<Meta>& tensors) {
  const Mesh& mesh = common_mesh(tensors);
  std::vector<Placement> placements;
  for (const Meta& tensor : tensors) placements.push_back(replicated(mesh, tensor));
  SpmdInfo info = in_place(placements);
  info.second.push_back(placed(mesh, {}));
  return info;
}

SpmdInfo clip_result(const Meta& total) {
  return {{replicated(mesh_of(total), total)}, {placed(mesh_of(total), {-1})}};
}

const Meta& one(const Inputs& inputs, size_t index) { return paddle::get<Meta>(inputs.at(index)); }

std::vector<Meta> list(const Inputs& inputs) {
  if (const Meta* only = paddle::get_if<Meta>(&inputs.at(0))) return {*only};
  return paddle::get<std::vector<Meta>>(inputs[0]);
}

}  // namespace

SpmdInfo norm_op(const Inputs& inputs, const Attributes& attributes) {
  return norm(list(inputs), paddle::any_cast<bool>(attributes.at(0)),
              paddle::any_cast<int>(attributes.at(1)));
}

SpmdInfo clip_result_op(const Inputs& inputs, const Attributes&) {
  return clip_result(one(inputs, 0));
}

SpmdInfo scale_op(const Inputs& inputs, const Attributes&) {
  return scale(list(inputs), one(inputs, 1));
}

SpmdInfo clip_op(const Inputs& inputs, const Attributes&) { return clip(list(inputs)); }

// A placeholder is absent as far as the rule goes, and stays where it is.

SpmdInfo adam_op(const Inputs& in, const Attributes& attributes) {
  const bool has_master = paddle::any_cast<bool>(attributes.at(0));
  const bool has_maximum = paddle::any_cast<bool>(attributes.at(1));
  SpmdInfo info = adam(one(in, 0), one(in, 1), one(in, 2), one(in, 3), one(in, 4),
                       has_maximum ? one(in, 5) : Meta(), one(in, 6), one(in, 7),
                       has_master ? one(in, 8) : Meta(), one(in, 9));
  if (!has_maximum) info.first[5] = info.second[3] = one(in, 5).dist_attr();
  if (!has_master) info.first[8] = info.second[6] = one(in, 8).dist_attr();
  return info;
}

SpmdInfo sgd_op(const Inputs& in, const Attributes& attributes) {
  const bool has_master = paddle::any_cast<bool>(attributes.at(0));
  SpmdInfo info =
      sgd(one(in, 0), one(in, 1), one(in, 2), has_master ? one(in, 3) : Meta(), one(in, 4));
  if (!has_master) info.first[3] = info.second[1] = one(in, 3).dist_attr();
  return info;
}

PD_REGISTER_SPMD_RULE(paddle_moe_adam, PD_INFER_SPMD(adam));
PD_REGISTER_SPMD_RULE(paddle_moe_adamw, PD_INFER_SPMD(adam));
PD_REGISTER_SPMD_RULE(paddle_moe_sgd, PD_INFER_SPMD(sgd));
PD_REGISTER_SPMD_RULE(paddle_moe_squared_l2_norm, PD_INFER_SPMD(squared_l2_norm));
PD_REGISTER_SPMD_RULE(paddle_moe_clip_verdict, PD_INFER_SPMD(clip_result));
PD_REGISTER_SPMD_RULE(paddle_moe_scale, PD_INFER_SPMD(scale));
PD_REGISTER_SPMD_RULE(paddle_moe_clip_by_global_norm, PD_INFER_SPMD(clip));

}  // namespace paddle_moe::spmd
