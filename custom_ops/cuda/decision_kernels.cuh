// What an exact norm or adaptive rules need between measuring and applying.
#pragma once

#include "cuda/norm_kernels.cuh"

namespace paddle_moe::cuda {

struct SlotArguments {
  Chunks<Row> chunks;
  const double* partials;
  Order order;
  SlotsOutput output;  // zero to begin with
};

static __global__ void __launch_bounds__(kThreads) total_slots_of_rows(SlotArguments arguments) {
  const Chunks<Row>& chunks = arguments.chunks;
  const SlotsOutput& output = arguments.output;
  if (blockIdx.x == 0 && threadIdx.x == 0) output.flag_and_totals[0] = output.flag;
  for (int64_t row = blockIdx.x; row < chunks.row_count; row += gridDim.x) {
    if (!output.takes(chunks.rows[row])) continue;
    const double total =
        total_of_range(arguments.order, arguments.partials, chunks.first_chunk + row);
    if (threadIdx.x == 0) output.flag_and_totals[1 + chunks.rows[row].slot] = total;
  }
}

// A Team, see core/adaptive.h.
struct WholeBlock {
  int64_t first, stride;

  __device__ double total(Order order, double value) const {
    __shared__ double shared;
    value = block_total(order, value);
    if (threadIdx.x == 0) shared = value;
    __syncthreads();
    return shared;
  }
  __device__ void sync() const { __syncthreads(); }
};

struct DecisionArguments {
  Chunks<Row> chunks;
  const double* partials;
  Totals totals;
  Decider decider;
  Decision* decision;
};

// One block, since the rules' state may change only once.
static __global__ void __launch_bounds__(kThreads) decide_once(DecisionArguments arguments) {
  arguments.decider.decide(WholeBlock{threadIdx.x, kThreads}, arguments.totals, arguments.decision);
  __syncthreads();
  ClipResult& clip_result = arguments.decision->clip_result;
  if (!clip_result.skip) return;
  const double tag = culprit(arguments.chunks, arguments.partials);
  if (threadIdx.x == 0) clip_result.culprit = tag;
}

struct ApplyArguments {
  DeviceTable table;
  const ClipResult* clip_result;
  const double* tensor_factors;
};

static __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    scale_as_decided(ApplyArguments arguments) {
  if (arguments.clip_result->skip) return;
  scale_rows(arguments.table, arguments.clip_result->factor, arguments.tensor_factors);
}

}  // namespace paddle_moe::cuda
