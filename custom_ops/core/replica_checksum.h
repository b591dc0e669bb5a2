// The replica checksum: one number that shows whether the replicas of the gradients agree.
// paddle_moe/clip/replica_checksum.py reads it.
//
// The ranks that hold a gradient have weights that add up to 0. Each adds its weight times the
// logarithm of the gradient's total, so equal replicas cancel over the ranks, and a small tensor
// that is off by some fraction shows as clearly as a large one.
#pragma once

#include "core/norm.h"

namespace paddle_moe {

PM_INLINE double replica_checksum_term(double weight, double total) {
  constexpr double kOffset = 100;  // or a total of 1 would look like a missing gradient
  return weight != 0 && total > 0 && is_finite(total) ? weight * (log(total) + kOffset) : 0;
}

struct ReplicaChecksumOutput {
  double start;   // what the rows are added to
  double* parts;  // the checksum's positive and negative part, as an all-reduce by MAX needs them
  double* rows;   // every row's total, and then every row's tag

  PM_INLINE void write(double sum) const {
    parts[0] = start + sum > 0 ? start + sum : 0;
    parts[1] = start + sum < 0 ? -(start + sum) : 0;
  }
};

}  // namespace paddle_moe
