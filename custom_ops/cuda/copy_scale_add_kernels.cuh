// copy_scale_add in one launch (see core/copy_scale_add.h).
#pragma once

#include "core/copy_scale_add.h"
#include "cuda/packs.cuh"

namespace paddle_moe::cuda {

// A block takes a part of a chunk, or one weight's gradient would leave most of the GPU idle.
constexpr int kCopyParts = 4, kCopyPart = kChunkSize / kCopyParts;

struct CopyScaleAddArguments {
  Chunks<CopyScaleAddRow> chunks;  // without arrays if there is one row
  CopyScaleAddRow only_row;        // which then needs no table, as in a backward hook
};

// Moves `count` spans, with several loads in flight.
template <int kCount, class From, class To>
__device__ void copy_scale_add_spans(const From* source, To* target, int count,
                                     WiderOf<From, To> factor, bool adds) {
  constexpr int kInFlight = 4;
  const auto* from = reinterpret_cast<const Span<From, kCount>*>(source);
  auto* to = reinterpret_cast<Span<To, kCount>*>(target);
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    Span<From, kCount> given[kInFlight]{};
    Span<To, kCount> own[kInFlight]{};
#pragma unroll
    for (int step = 0, index = first; step < kInFlight; ++step, index += kThreads) {
      if (index < count && source) given[step] = from[index];
      if (index < count && adds) own[step] = to[index];
    }
#pragma unroll
    for (int step = 0, index = first; step < kInFlight; ++step, index += kThreads) {
#pragma unroll
      for (int lane = 0; lane < kCount; ++lane) {
        To& value = own[step].values[lane];
        value = copy_scale_add_element(given[step].values[lane], value, factor, adds);
      }
      if (index < count) to[index] = own[step];
    }
  }
}

template <class From, class To>
__device__ void copy_scale_add_part(const CopyScaleAddRow& row, int64_t begin, int count) {
  constexpr int kCount = 16 / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));
  const auto factor = static_cast<WiderOf<From, To>>(row.whole_factor());
  const From* source = row.source ? reinterpret_cast<const From*>(row.source) + begin : nullptr;
  To* target = reinterpret_cast<To*>(row.target) + begin;
  const bool is_aligned = reinterpret_cast<uintptr_t>(source) % (kCount * sizeof(From)) == 0 &&
                          reinterpret_cast<uintptr_t>(target) % (kCount * sizeof(To)) == 0;
  const int packed = is_aligned ? count / kCount * kCount : 0;
  copy_scale_add_spans<kCount>(source, target, packed / kCount, factor, row.adds);
  copy_scale_add_spans<1>(source ? source + packed : nullptr, target + packed, count - packed,
                          factor, row.adds);
}

static __global__ void __launch_bounds__(kThreads, 3)
    copy_scale_add_chunks(CopyScaleAddArguments arguments) {
  const Chunks<CopyScaleAddRow>& chunks = arguments.chunks;
  for (int64_t index = blockIdx.x; index < chunks.count * kCopyParts; index += gridDim.x) {
    CopyScaleAddRow row = arguments.only_row;
    int64_t begin = index * kCopyPart;
    if (chunks.rows) {
      const int64_t number = chunks.row_of(index / kCopyParts);
      row = chunks.rows[number];
      begin -= chunks.first_chunk[number] * kChunkSize;
    }
    const int64_t left = row.size - begin;
    if (left <= 0 || row.does_nothing()) continue;
    const int count = left < kCopyPart ? left : kCopyPart;
    with_type(row.source_type, [&](auto from) {
      with_type(row.target_type, [&](auto to) {
        copy_scale_add_part<decltype(from), decltype(to)>(row, begin, count);
      });
    });
  }
}

}  // namespace paddle_moe::cuda
