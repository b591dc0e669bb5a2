// Optimizer updates. Each is one functor, which the CPU runs on vectors and CUDA on scalars.
#pragma once

#include "core/clip_rule.h"
#include "core/slots.h"

namespace paddle_moe {

enum class UpdateRule : int { kSgd, kAdam, kAmsGrad };  // AdamW is Adam with a `decay`

constexpr int kMaxStates = 3;

struct Settings {
  double rate_scale;  // of the learning rate
  double decay;       // decoupled from the gradient, as in AdamW
  double l1, l2;      // added to the gradient after the clip
  double beta1, beta2, epsilon;
};

// One parameter. All arrays are contiguous, and either all float64 or none.
struct UpdateRow {
  char* weight;
  char* master;  // float32, or null; if there is one, it stands for `weight`
  char* gradient;
  char* states[kMaxStates];
  char* powers[2];  // of beta1 and beta2, one element each, in the type of the arithmetic
  int64_t size;
  Settings settings;
  DType weight_type, gradient_type, state_type;
  bool clipped;
  bool weight_leads;  // an element that is not its master, rounded, has been set by hand, and stays
  uint8_t padding[3];  // spelled out, so that rows can be compared as bytes
};

// What all rows of a step share. Pointers are to the backend's memory, and may be null.
struct StepInputs {
  Scalar rate;
  const Verdict* verdict;
  Flag skip_flag;
  const double* tensor_factors = nullptr;  // AdaGC's
  const Slots* slots = nullptr;            // of each row, which a backend fills in for those

  PM_INLINE bool skip() const { return (verdict && verdict->skip) || skip_flag.get(); }

  // Calls body(chunk, factor) for the parts of a chunk that have factors of their own.
  template <class Body>
  PM_INLINE void for_each_part(const Chunk& chunk, Body body) const {
    const Slots own = tensor_factors ? slots[chunk.row] : Slots{};
    own.for_each_part(chunk, [&](const Chunk& part, int64_t slot) {
      body(part, (verdict ? verdict->factor : 1) * (slot == kNoSlot ? 1 : tensor_factors[slot]));
    });
  }
};

// In the functors, S is float or double, V is S or a vector of S, and Maths has sqrt(V).

template <class S>
struct GradientTerms {
  Factor<S> factor;
  S l1, l2;

  PM_INLINE static GradientTerms of(const UpdateRow& row, double factor) {
    return {Factor<S>::of(row.clipped ? factor : 1), S(row.settings.l1), S(row.settings.l2)};
  }

  template <class V>
  PM_INLINE V apply(V gradient, V weight) const {
    gradient = factor.times(gradient);
    if (l2 != 0) gradient += l2 * weight;
    if (l1 != 0) gradient += weight > 0 ? V{} + l1 : weight < 0 ? V{} - l1 : V{};
    return gradient;
  }
};

template <class S>
struct Sgd {
  static constexpr int kStates = 0;
  GradientTerms<S> terms;
  S rate;

  PM_INLINE static Sgd of(const UpdateRow& row, double rate, double factor) {
    return {GradientTerms<S>::of(row, factor), S(rate * row.settings.rate_scale)};
  }

  template <class Maths, class V>
  PM_INLINE V step(V weight, V gradient, V (&)[kMaxStates]) const {
    return weight - rate * terms.apply(gradient, weight);
  }

  PM_INLINE static void finish(const UpdateRow&) {}
};

template <class S, bool kAmsGrad>
struct AdamFamily {
  static constexpr int kStates = kAmsGrad ? 3 : 2;
  GradientTerms<S> terms;
  S beta1, beta2, rate, epsilon, decay;

  // The bias correction goes into the rate and epsilon, which leaves one division an element.
  PM_INLINE static AdamFamily of(const UpdateRow& row, double rate, double factor) {
    const Settings& settings = row.settings;
    rate *= settings.rate_scale;
    const double first = 1.0 - *reinterpret_cast<const S*>(row.powers[0]);
    const double second = sqrt(1.0 - *reinterpret_cast<const S*>(row.powers[1]));
    return {GradientTerms<S>::of(row, factor),
            S(settings.beta1),
            S(settings.beta2),
            S(rate * second / first),
            S(settings.epsilon * second),
            S(rate * settings.decay)};
  }

  template <class Maths, class V>
  PM_INLINE V step(V weight, V gradient, V (&states)[kMaxStates]) const {
    gradient = terms.apply(gradient, weight);
    states[0] = beta1 * states[0] + (1 - beta1) * gradient;
    states[1] = beta2 * states[1] + (1 - beta2) * gradient * gradient;
    if constexpr (kAmsGrad) states[2] = states[2] > states[1] ? states[2] : states[1];
    return weight - decay * weight -
           rate * (states[0] / (Maths::sqrt(states[kStates - 1]) + epsilon));
  }

  // Once for each row, after all of its chunks.
  PM_INLINE static void finish(const UpdateRow& row) {
    *reinterpret_cast<S*>(row.powers[0]) *= S(row.settings.beta1);
    *reinterpret_cast<S*>(row.powers[1]) *= S(row.settings.beta2);
  }
};

// A functor in both precisions.
template <class Single, class Double>
struct Functors {
  using InFloat = Single;
  using InDouble = Double;

  PM_INLINE static void finish(const UpdateRow& row) {
    row.weight_type == DType::kFloat64 ? Double::finish(row) : Single::finish(row);
  }
};

// The one list of update rules.
template <class Body>
inline __attribute__((always_inline)) auto with_rule(UpdateRule rule, Body body) {
  if (rule == UpdateRule::kSgd) return body(Functors<Sgd<float>, Sgd<double>>{});
  if (rule == UpdateRule::kAdam)
    return body(Functors<AdamFamily<float, false>, AdamFamily<double, false>>{});
  return body(Functors<AdamFamily<float, true>, AdamFamily<double, true>>{});
}

}  // namespace paddle_moe
