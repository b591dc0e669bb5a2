// From a step's totals to its clip result. The CPU, CUDA and the registered ops all decide here.
#pragma once

#include "core/norm.h"

namespace paddle_moe {

// Ranks exchange a total for each counted subtotal, and then these. clip/result.py has the same
// list.
enum ExtraTotal : int {
  kWatched,   // values that are counted elsewhere or not at all, and only have to be finite
  kFailed,    // not 0 if a rank's input failed its checks
  kOverflow,  // not 0 if a rank's loss scaler wants the step skipped
  kExtraTotals
};

struct Totals {
  const double* values;
  int counted;
  bool has_extras;

  PM_INLINE double total(Order order) const {
    double all = 0;
    for (int subtotal = 0; subtotal < counted; ++subtotal)
      all = combine(order, all, values[subtotal]);
    return all;
  }

  PM_INLINE double extra(ExtraTotal which) const {
    return has_extras ? values[counted + which] : 0;
  }
};

constexpr int32_t kNoCulprit = INT32_MAX;

// All doubles, because it lives in a float64 tensor. clip/result.py has the same fields.
struct ClipResult {
  double norm;
  double factor;
  double skip;
  double failed;   // whether it is skipped because a rank's input failed its checks
  double culprit;  // the lowest tag of a non-finite row, which a backend adds to a skipped step
};

struct ClipRule {
  double max_norm;
  Order order;
  bool skip_nonfinite;

  PM_INLINE double factor_for(double norm) const {
    return norm <= max_norm || !is_finite(max_norm) ? 1 : max_norm / norm;
  }

  PM_INLINE ClipResult decide(const Totals& totals) const {
    return decide(totals, totals.total(order));
  }

  // With the `total` of the counted subtotals.
  PM_INLINE ClipResult decide(const Totals& totals, double total) const {
    if (totals.extra(kFailed) != 0) return {static_cast<double>(NAN), 1, 1, 1, kNoCulprit};
    if (!is_finite(totals.extra(kWatched))) total += totals.extra(kWatched);
    const double norm = root(order, total);
    const bool skip = totals.extra(kOverflow) != 0 || (skip_nonfinite && !is_finite(norm));
    return {norm, skip ? 1 : factor_for(norm), skip ? 1.0 : 0.0, 0, kNoCulprit};
  }
};

}  // namespace paddle_moe
