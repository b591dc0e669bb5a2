// The arithmetic of a norm and of the clip that follows from it.
#pragma once

#include <cmath>

#include "core/dtype.h"

namespace paddle_moe {

// What is accumulated: the largest magnitude, the sum of magnitudes or the sum of squares.
enum class Order : int { kMax = 0, kL1 = 1, kL2 = 2 };

PM_INLINE bool is_finite(double value) { return value - value == 0; }

PM_INLINE double term(Order order, double value) {
  return order == Order::kL2 ? value * value : fabs(value);
}

// Unlike fmax, keeps a NaN from either side.
PM_INLINE double combine(Order order, double a, double b) {
  if (order != Order::kMax) return a + b;
  return a > b || a != a ? a : b;
}

// Short runs are summed in float, which is fast on every device. A sum outside this range may have
// overflowed or lost terms to underflow, and is taken again in double.
PM_INLINE bool float_sum_is_exact_enough(float sum) { return sum >= 0x1p-100f && sum < 0x1p127f; }

// The total of a bucket as it goes into an all-reduce, where MAX would drop a NaN.
PM_INLINE double for_all_reduce(Order order, double total) {
  return order == Order::kMax && total != total ? static_cast<double>(INFINITY) : total;
}

// A float64 factor for elements of type S. In float it is a product of two, because clipping a
// gradient near 3e38 takes a factor that one float cannot hold.
template <class S>
struct Factor {
  S first, second;

  PM_INLINE static Factor of(double factor) {
    const double magnitude = fabs(factor);
    if (std::is_same_v<S, float> && magnitude < 0x1p-126) return {S(factor * 0x1p126), S(0x1p-126)};
    if (std::is_same_v<S, float> && magnitude > 0x1p127) return {S(factor * 0x1p-127), S(0x1p127)};
    return {S(factor), S(1)};
  }

  template <class V>
  PM_INLINE V times(V value) const {
    return value * first * second;
  }
};

// The totals that ranks exchange are one number for each counted bucket, and then these.
enum ExtraTotal : int {
  kWatched,  // values that are counted elsewhere or not at all, and only have to be finite
  kRefused,  // not 0 if a rank refused its input
  kExtraTotals
};

struct Limit {
  double max_norm;
  Order order;
  bool skip_nonfinite;
};

// The outcome of a step. All doubles, because it lives in a float64 tensor.
struct Verdict {
  double norm;
  double factor;
  double skip;
};

// Skipped steps so far. Host memory, so that looking at it never waits for a GPU.
struct Tally {
  int64_t skipped;
  int32_t culprit;  // tag of the first non-finite row of the last skipped step
  int32_t refused;  // whether that step was skipped because another rank refused its input
};
constexpr int32_t kNoCulprit = INT32_MAX;

PM_INLINE Verdict judge(const double* totals, int buckets, const Limit& limit) {
  const int counted = buckets - kExtraTotals;
  if (totals[counted + kRefused] != 0) return {static_cast<double>(NAN), 1, 1};
  double total = 0;
  for (int bucket = 0; bucket < counted; ++bucket) {
    total = combine(limit.order, total, totals[bucket]);
  }
  if (!is_finite(totals[counted + kWatched])) total += totals[counted + kWatched];
  const double norm = limit.order == Order::kL2 ? sqrt(total) : total;
  if (limit.skip_nonfinite && !is_finite(norm)) return {norm, 1, 1};
  const bool leave = norm <= limit.max_norm || !is_finite(limit.max_norm);
  return {norm, leave ? 1 : limit.max_norm / norm, 0};
}

}  // namespace paddle_moe
