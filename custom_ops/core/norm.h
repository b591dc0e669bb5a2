// The arithmetic of measuring a norm, and of scaling by a factor.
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

PM_INLINE double root(Order order, double total) {
  return order == Order::kL2 ? sqrt(total) : total;
}

// Unlike fmax, keeps a NaN from either side.
PM_INLINE double combine(Order order, double a, double b) {
  if (order != Order::kMax) return a + b;
  return a > b || a != a ? a : b;
}

// Short runs are summed in float, which is fast on every device. A sum outside this range may have
// overflowed or lost terms to underflow, and is taken again in double.
PM_INLINE bool float_sum_is_exact_enough(float sum) { return sum >= 0x1p-100f && sum < 0x1p127f; }

// The total of a subtotal as it goes into an all-reduce, where MAX would drop a NaN.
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

}  // namespace paddle_moe
