// A clip in three launches: a partial for each chunk, a total for each subtotal, and the scaling.
#pragma once

#include "core/backend.h"
#include "cuda/packs.cuh"

namespace paddle_moe::cuda {

struct DeviceTable {
  Chunks<Row> chunks;
  const View* views;
  const int64_t* first_chunk_of_subtotal;
};

// Valid in thread 0. A fixed tree, where atomics would add in a different order every run.
inline __device__ double block_total(Order order, double value) {
  __shared__ double of_warp[kThreads / 32];
  for (int distance = 16; distance > 0; distance /= 2) {
    value = combine(order, value, __shfl_down_sync(0xffffffffu, value, distance));
  }
  __syncthreads();  // thread 0 may still be reading the previous call's values
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / 32; ++warp) value = combine(order, value, of_warp[warp]);
  }
  return value;
}

// One float64 operation a tile of 64 bytes, unless the values are float64 or of extreme size.
template <Order kOrder, class T, int kPacks>
__device__ double measure_tile(const Pack<T> (&tile)[kPacks]) {
  if constexpr (!std::is_same_v<T, double>) {
    float sum = 0;
    uint32_t largest = 0;  // magnitudes are ordered like their bits, with NaN above infinity
#pragma unroll
    for (const Pack<T>& pack : tile) {
      float pack_sum = 0;
#pragma unroll
      for (const T element : pack.values) {
        const float value = widen(element);
        const uint32_t bits = bit_cast<uint32_t>(value) & 0x7fffffffu;
        largest = kOrder != Order::kMax ? largest | bits : bits > largest ? bits : largest;
        pack_sum += kOrder == Order::kL2 ? value * value : fabsf(value);
      }
      sum += pack_sum;
    }
    if (kOrder == Order::kMax) return bit_cast<float>(largest);
    if (float_sum_is_exact_enough(sum) || largest == 0) return sum;
  }
  double total = 0;
#pragma unroll
  for (const Pack<T>& pack : tile) {
#pragma unroll
    for (const T element : pack.values)
      total = combine(kOrder, total, term(kOrder, widen(element)));
  }
  return total;
}

struct MeasureArguments {
  DeviceTable table;
  double* partials;
};

template <Order kOrder>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    measure_chunks(MeasureArguments arguments) {
  const DeviceTable& table = arguments.table;
  for (int64_t index = blockIdx.x; index < table.chunks.count; index += gridDim.x) {
    const Chunk chunk = table.chunks.at(index);
    const Row row = table.chunks.rows[chunk.row];
    double partial = with_type(row.dtype, [&](auto element) {
      const ChunkAccess<decltype(element)> access(row, table.views, chunk);
      return access.template fold_tiles<false>(0, [](const auto& tile, double total) {
        return combine(kOrder, total, measure_tile<kOrder>(tile));
      });
    });
    partial = block_total(kOrder, partial);
    if (threadIdx.x != 0) continue;
    if (kOrder != Order::kMax && row.view != kContiguous) partial *= table.views[row.view].repeats;
    arguments.partials[index] = partial;
  }
}

// Of the chunks from first[0] to first[1]. Valid in thread 0.
inline __device__ double total_of_range(Order order, const double* partials, const int64_t* first) {
  const int64_t end = first[1];
  double total = 0;
#pragma unroll 8
  for (int64_t index = first[0] + threadIdx.x; index < end; index += kThreads) {
    total = combine(order, total, partials[index]);
  }
  return block_total(order, total);
}

// For subtotals and for rows alike: each is a range of chunks.
struct TotalArguments {
  const double* partials;
  const int64_t* first_chunk;  // of each range, and the end of the last
  int64_t ranges;
  MeasureOptions options;
  double* totals;
};

static __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    total_ranges(TotalArguments arguments) {
  const Order order = arguments.options.order;
  for (int64_t range = blockIdx.x; range < arguments.ranges; range += gridDim.x) {
    const double total = total_of_range(order, arguments.partials, arguments.first_chunk + range);
    if (threadIdx.x == 0) arguments.totals[range] = arguments.options.outgoing(range, total);
  }
}

struct ReplicaChecksumArguments {
  Chunks<Row> chunks;
  ReplicaChecksumOutput output;  // whose rows have their totals already
};

// One block.
static __global__ void __launch_bounds__(kThreads)
    replica_checksum_rows(ReplicaChecksumArguments arguments) {
  const Chunks<Row>& chunks = arguments.chunks;
  double sum = 0;
  for (int64_t row = threadIdx.x; row < chunks.row_count; row += kThreads) {
    sum += replica_checksum_term(chunks.rows[row].weight, arguments.output.rows[row]);
    arguments.output.rows[chunks.row_count + row] = chunks.rows[row].tag;
  }
  sum = block_total(Order::kL1, sum);
  if (threadIdx.x == 0) arguments.output.write(sum);
}

inline __device__ void scale_rows(const DeviceTable& table, double global,
                                  const double* tensor_factors = nullptr) {
  if (global == 1 && !tensor_factors) return;
  // Backward, to start on what the norm pass has left in the L2 cache.
  for (int64_t index = table.chunks.count - 1 - blockIdx.x; index >= 0; index -= gridDim.x) {
    const Chunk chunk = table.chunks.at(index);
    const Row row = table.chunks.rows[chunk.row];
    const double wide_factor = row.factor(global, tensor_factors);
    if (wide_factor == 1) continue;
    with_type(row.dtype, [&](auto element) {
      using T = decltype(element);
      const auto factor = Factor<Wide<T>>::of(wide_factor);
      ChunkAccess<T>(row, table.views, chunk).template fold_tiles<true>(0, [&](auto& tile, double) {
#pragma unroll
        for (Pack<T>& pack : tile) {
#pragma unroll
          for (T& value : pack.values) value = narrow<T>(factor.times(widen(value)));
        }
        return 0.0;
      });
    });
  }
}

struct ScaleArguments {
  DeviceTable table;
  Scalar factor;
};

static __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    scale_chunks(ScaleArguments arguments) {
  scale_rows(arguments.table, arguments.factor.get());
}

struct DecideArguments {
  DeviceTable table;
  const double* partials;
  Totals totals;
  ClipRule rule;
  bool then_scale;
  ClipResult* clip_result;
};

// Valid in thread 0.
inline __device__ double culprit(const Chunks<Row>& chunks, const double* partials) {
  double earliness = 0;  // the largest belongs to the lowest tag
  for (int64_t index = threadIdx.x; index < chunks.count; index += kThreads) {
    if (is_finite(partials[index])) continue;
    earliness = combine(Order::kMax, earliness, kNoCulprit - chunks.rows[chunks.row_of(index)].tag);
  }
  return kNoCulprit - block_total(Order::kMax, earliness);
}

// Every block works out the clip result for itself, which saves a launch after the all-reduce.
static __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    decide_and_scale(DecideArguments arguments) {
  __shared__ ClipResult clip_result;
  if (threadIdx.x == 0) {
    clip_result = arguments.rule.decide(arguments.totals);
    if (blockIdx.x == 0) *arguments.clip_result = clip_result;
  }
  __syncthreads();
  if (clip_result.skip && blockIdx.x == 0) {
    const double tag = culprit(arguments.table.chunks, arguments.partials);
    if (threadIdx.x == 0) arguments.clip_result->culprit = tag;
  }
  if (arguments.then_scale) scale_rows(arguments.table, clip_result.factor);
}

}  // namespace paddle_moe::cuda
