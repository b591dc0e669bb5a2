// Adaptive gradient clipping. paddle_moe/adaptive.py has the rules in words, and the order of their
// numbers.
//
// Each rule first decides on a step, and only then learns from it, since a later rule may skip it.
// A Team is the threads that run this together. It has `first` and `stride` for sharing out a loop,
// `total(order, value)`, which every thread gets, and `sync()`.
#pragma once

#include "core/norm.h"

namespace paddle_moe {

constexpr double kNoLimit = static_cast<double>(INFINITY);

enum class RuleKind : int { kZClip, kAdaGC, kSkipSpikes };
constexpr int kMaxRules = 3;

struct AdaptiveRule {
  RuleKind kind;
  double options[3];
  double* state;  // the number of steps that it has learned from, and then its own numbers
};

struct Adaptive {
  AdaptiveRule rules[kMaxRules];
  int count = 0;
  // For AdaGC, one of each for every whole tensor.
  int64_t tensors = 0;
  const double* tensor_totals = nullptr;
  double* tensor_factors = nullptr;
};

struct ZClip {
  static constexpr double kEpsilon = 1e-6;
  double alpha, z_thresh, warmup_steps;
  double &steps, &mean, &variance;

  PM_INLINE static ZClip of(const AdaptiveRule& rule) {
    return {rule.options[0], rule.options[1], rule.options[2],
            rule.state[0],   rule.state[1],   rule.state[2]};
  }

  PM_INLINE double threshold() const {
    return steps < warmup_steps ? kNoLimit : mean + z_thresh * (sqrt(variance) + kEpsilon);
  }

  PM_INLINE double clipped(double norm) const {
    const double z = (norm - mean) / (sqrt(variance) + kEpsilon);
    const bool is_spike = steps >= warmup_steps && z > z_thresh;
    return is_spike ? mean + z_thresh * z_thresh * sqrt(variance) / z : norm;
  }

  // By one thread.
  PM_INLINE void learn(double norm) {
    if (steps < warmup_steps) {  // Welford's running mean and variance
      const double distance = norm - mean;
      mean += distance / (steps + 1);
      variance += (distance * (norm - mean) - variance) / (steps + 1);
    } else {
      const double left = clipped(norm);
      mean = alpha * mean + (1 - alpha) * left;
      variance = alpha * variance + (1 - alpha) * (left - mean) * (left - mean);
    }
  }
};

struct SkipSpikes {
  int64_t window, steps;
  double sigmas;
  double* norms;  // a ring

  PM_INLINE static SkipSpikes of(const AdaptiveRule& rule) {
    return {static_cast<int64_t>(rule.options[0]), static_cast<int64_t>(rule.state[0]),
            rule.options[1], rule.state + 1};
  }

  template <class Team>
  PM_INLINE double threshold(const Team& team) const {
    const int64_t count = steps < window ? steps : window;
    if (count < 2 || 2 * count < window) return kNoLimit;
    double sum = 0, squares = 0;  // of distances from the first, so that equal norms give it back
    for (int64_t at = team.first; at < count; at += team.stride) sum += norms[at] - norms[0];
    const double mean = norms[0] + team.total(Order::kL1, sum) / count;
    for (int64_t at = team.first; at < count; at += team.stride)
      squares += (norms[at] - mean) * (norms[at] - mean);
    return mean + sigmas * sqrt(team.total(Order::kL1, squares) / (count - 1));
  }

  // By one thread.
  PM_INLINE void learn(double norm) { norms[steps % window] = norm; }
};

struct AdaGC {
  double ratio, beta;
  bool is_warming_up;
  double* history;  // 0 where a tensor has none yet
  const Adaptive& adaptive;
  Order order;

  PM_INLINE static AdaGC of(const AdaptiveRule& rule, const Adaptive& adaptive, Order order) {
    return {rule.options[0], rule.options[1], rule.state[0] < rule.options[2],
            rule.state + 1,  adaptive,        order};
  }

  PM_INLINE double norm_of(int64_t tensor) const {
    return root(order, adaptive.tensor_totals[tensor]);
  }

  PM_INLINE double clipped(int64_t tensor, double norm) const {
    const double limit = ratio * history[tensor];
    return !is_warming_up && limit > 0 && norm > limit ? limit : norm;
  }

  // Sets each tensor's factor, and gives what is left of `norm`. Earlier rules have made `factor`.
  template <class Team>
  PM_INLINE double clip(const Team& team, double norm, double factor) const {
    double before = 0, after = 0, changes = 0;
    for (int64_t tensor = team.first; tensor < adaptive.tensors; tensor += team.stride) {
      const double own = factor * norm_of(tensor), left = clipped(tensor, own);
      if (left < own) adaptive.tensor_factors[tensor] = left / own, changes = 1;
      before = combine(order, before, term(order, own));
      after = combine(order, after, term(order, left));
    }
    if (team.total(Order::kMax, changes) == 0) return norm;
    before = team.total(order, before), after = team.total(order, after);
    // Tensors that the ranks have yet to agree on are in the norm, but not among these.
    const double all = term(order, norm), rest = order == Order::kMax ? all : all - before;
    return root(order, all - before > 1e-9 * all ? combine(order, after, rest) : after);
  }

  template <class Team>
  PM_INLINE void learn(const Team& team, double factor_before, double last_factor) {
    for (int64_t tensor = team.first; tensor < adaptive.tensors; tensor += team.stride) {
      const double own = (is_warming_up ? last_factor : factor_before) * norm_of(tensor);
      double& known = history[tensor];
      if (own == 0) continue;
      if (known == 0 || is_warming_up) {
        known = known == 0 || own < known ? own : known;
      } else {
        known = beta * known + (1 - beta) * clipped(tensor, own);
      }
    }
  }
};

}  // namespace paddle_moe
