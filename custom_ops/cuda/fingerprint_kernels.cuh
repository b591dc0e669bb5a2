// A fingerprint in one launch (see core/fingerprint.h).
#pragma once

#include "cuda/norm_kernels.cuh"

namespace paddle_moe::cuda {

struct FingerprintArguments {
  FingerprintInput input;
  double* parts;
};

static __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    fingerprint_parts(FingerprintArguments arguments) {
  const FingerprintInput input = arguments.input;
  for (int64_t part = blockIdx.x; part < kFingerprintParts; part += gridDim.x) {
    const uint32_t own =
        input.sum(part * kThreads + threadIdx.x, input.size, kFingerprintParts * kThreads);
    // Whole numbers below 2^53, so the float64 sum is exact.
    const double total = part * kThreads < input.size ? block_total(Order::kL1, own) : 0;
    if (threadIdx.x == 0) arguments.parts[part] = total;
  }
}

}  // namespace paddle_moe::cuda
