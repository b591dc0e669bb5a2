// The clip result where it takes more than ClipRule: from exact totals, or through adaptive rules.
#pragma once

#include "core/adaptive.h"
#include "core/clip_rule.h"
#include "core/exact_sum.h"

namespace paddle_moe {

// All doubles, like the ClipResult that it starts with. clip/result.py has the same fields.
struct Decision {
  ClipResult clip_result;
  double limit;      // the lowest norm past which a rule, or the ceiling, would have acted
  double spike;      // the norm for which SkipSpikes has skipped the step, or 0
  double threshold;  // that it has passed
};

struct Decider {
  ClipRule rule;
  const double* digits = nullptr;  // kDigits for each counted subtotal, if the norm is exact
  Adaptive adaptive{};

  template <class Team>
  PM_INLINE void decide(const Team& team, const Totals& totals, Decision* output) const {
    Decision decision{rule.decide(totals, total_of(totals)), rule.max_norm, 0, 0};
    for (int64_t tensor = team.first; tensor < adaptive.tensors; tensor += team.stride)
      adaptive.tensor_factors[tensor] = 1;
    if (!decision.clip_result.skip && is_finite(decision.clip_result.norm)) adapt(team, decision);
    if (team.first == 0) *output = decision;
  }

 private:
  // Digits cannot hold an inf or a NaN, so those come from the plain totals.
  PM_INLINE double total_of(const Totals& totals) const {
    const double plain = totals.total(rule.order);
    if (!digits || !is_finite(plain)) return plain;
    ExactSum sum{};
    for (int subtotal = 0; subtotal < totals.counted; ++subtotal)
      sum.add_digits(digits + subtotal * kDigits);
    sum.carry();
    return sum.rounded();
  }

  template <class Team>
  PM_INLINE void adapt(const Team& team, Decision& decision) const {
    double norm = decision.clip_result.norm, factor = 1;
    double norm_before[kMaxRules] = {}, factor_before[kMaxRules] = {};
    for (int index = 0; index < adaptive.count && !decision.spike; ++index) {
      const AdaptiveRule& each = adaptive.rules[index];
      norm_before[index] = norm, factor_before[index] = factor;
      if (each.kind == RuleKind::kAdaGC) {
        norm = AdaGC::of(each, adaptive, rule.order).clip(team, norm, factor);
      } else if (each.kind == RuleKind::kZClip) {
        const double left = ZClip::of(each).clipped(norm);
        if (left < norm) factor *= left / norm, norm = left;
        decision.limit = fmin(decision.limit, ZClip::of(each).threshold());
      } else {
        const double threshold = SkipSpikes::of(each).threshold(team);
        if (norm > threshold) decision.spike = norm, decision.threshold = threshold;
        decision.limit = fmin(decision.limit, threshold);
      }
    }
    factor *= rule.factor_for(norm);
    decision.clip_result.skip = decision.spike != 0;
    decision.clip_result.factor = decision.spike ? 1 : factor;

    for (int index = 0; index < adaptive.count; ++index) {
      const AdaptiveRule& each = adaptive.rules[index];
      if (decision.spike && each.kind != RuleKind::kSkipSpikes) continue;
      if (each.kind == RuleKind::kAdaGC)
        AdaGC::of(each, adaptive, rule.order).learn(team, factor_before[index], factor);
      team.sync();  // all have read what the first is about to write
      if (team.first != 0) continue;
      if (each.kind == RuleKind::kZClip) ZClip::of(each).learn(norm_before[index]);
      if (each.kind == RuleKind::kSkipSpikes) SkipSpikes::of(each).learn(norm_before[index]);
      each.state[0] += 1;
    }
  }
};

}  // namespace paddle_moe
