// Optimizer updates. Each is one functor, which the CPU runs on vectors and CUDA on scalars.
#pragma once

#include "core/clip_rule.h"
#include "core/compact.h"
#include "core/lines.h"
#include "core/slots.h"

namespace paddle_moe {

// AdamW is Adam with a `decay`. The last three are Muon's passes, whose rows are pieces.
enum class UpdateRule : int { kSgd, kAdam, kAmsGrad, kMomentum, kNormalise, kMove };

constexpr int kMaxStates = 3;

struct Settings {
  double rate_scale;  // of the learning rate
  double decay;       // decoupled from the gradient, as in AdamW
  union {
    double l1;
    double shift;  // added to each element of a copy between Muon's buffers
  };
  double l2;     // like l1, added to the gradient after clipping
  double beta1;  // or Muon's momentum
  union {
    double beta2;
    double nesterov;  // 0 or 1
  };
  union {
    double epsilon;
    double update_scale;  // of an orthogonalised matrix
  };
};

// One parameter. All arrays are contiguous, and either all float64 or none.
struct UpdateRow {
  char* weight;
  char* master;  // null, or float32 that stands for `weight`, or its 16-bit remainder
  char* gradient;
  char* states[kMaxStates];
  char* powers[2];  // of beta1 and beta2, one element each, in the type of the arithmetic
  int64_t size;
  Settings settings;
  DType weight_type, gradient_type, state_type;
  bool clipped;
  bool follows_weight;  // an element that the user has overwritten resets its master weight
  bool has_remainder;
  bool is_matrix;      // so it has one state and one power, and Muon's passes step its pieces
  uint8_t padding[1];  // spelled out, so that rows can be compared as bytes

  PM_INLINE int master_width() const { return has_remainder ? 2 : 4; }
  PM_INLINE bool is_dithered() const { return state_type == DType::kBFloat16; }
  PM_INLINE uint32_t offset_of_dither() const {
    if (!is_dithered()) return 0;
    return dither_offset(bit_cast<uint32_t>(*reinterpret_cast<const float*>(powers[0])));
  }

  // The row whose arrays start at an element of a piece.
  PM_INLINE UpdateRow from(const Piece& piece, int64_t index) const {
    const int64_t source = piece.source.at(index), target = piece.target.at(index);
    UpdateRow rest = *this;
    rest.weight += target * size_of(weight_type);
    rest.gradient += source * size_of(gradient_type);
    if (master) rest.master += target * master_width();
    if (states[0]) rest.states[0] += source * size_of(state_type);
    return rest;
  }
};

// What all rows of a step share. Pointers are to the backend's memory, and may be null.
struct StepInputs {
  Scalar rate;
  const ClipResult* clip_result;
  Flag skip_flag;
  const double* tensor_factors = nullptr;  // AdaGC's
  const Slots* slots = nullptr;            // of each row, which a backend fills in for those
  const Piece* pieces = nullptr;           // likewise, for a rule that has kTakesPieces

  PM_INLINE bool skip() const { return (clip_result && clip_result->skip) || skip_flag.get(); }

  // Calls body(chunk, factor) for the parts of a chunk that have factors of their own.
  template <class Body>
  PM_INLINE void for_each_part(const Chunk& chunk, Body body) const {
    const Slots own = tensor_factors ? slots[chunk.row] : Slots{};
    own.for_each_part(chunk, [&](const Chunk& part, int64_t slot) {
      body(part,
           (clip_result ? clip_result->factor : 1) * (slot == kNoSlot ? 1 : tensor_factors[slot]));
    });
  }
};

// In the functors, S is float or double, V is S or a vector of S, and Maths has sqrt(V) and
// zero_below(V, S).

template <class S>
struct GradientTerms {
  Factor<S> factor;
  S l1, l2;
  bool is_plain;  // so `factor.first` is all

  PM_INLINE static GradientTerms of(const UpdateRow& row, double factor) {
    const auto own = Factor<S>::of(row.clipped ? factor : 1);
    const S l1 = row.settings.l1, l2 = row.settings.l2;
    return {own, l1, l2, own.second == 1 && l1 == 0 && l2 == 0};
  }

  template <class V>
  PM_INLINE V apply(V gradient, V weight) const {
    if (is_plain) return gradient * factor.first;
    gradient = factor.times(gradient);
    if (l2 != 0) gradient += l2 * weight;
    if (l1 != 0) gradient += weight > 0 ? V{} + l1 : weight < 0 ? V{} - l1 : V{};
    return gradient;
  }
};

template <class S>
struct Sgd {
  static constexpr int kStates = 0;
  static constexpr bool kTakesPieces = false;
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
  static constexpr bool kTakesPieces = false;
  GradientTerms<S> terms;
  S beta1, beta2, rate, epsilon, decay;
  S least_moment, least_gradient;  // below which they, and its square, would be subnormal

  // The bias correction goes into the rate and epsilon, which leaves one division an element.
  PM_INLINE static AdamFamily of(const UpdateRow& row, double rate, double factor) {
    const Settings& settings = row.settings;
    rate *= settings.rate_scale;
    const double first = 1.0 - *reinterpret_cast<const S*>(row.powers[0]);
    const double second = sqrt(1.0 - *reinterpret_cast<const S*>(row.powers[1]));
    // Subnormals are slow on many CPUs, and the moments of an idle weight would stay so for good.
    const S least = settings.epsilon * second > 0x1p-38 ? 0x1p-126 : 0;  // else they would matter
    return {GradientTerms<S>::of(row, factor),
            S(settings.beta1),
            S(settings.beta2),
            S(rate * second / first),
            S(settings.epsilon * second),
            S(rate * settings.decay),
            least,
            S(least ? 0x1p-63 / sqrt(1 - settings.beta2) : 0)};
  }

  template <class Maths, class V>
  PM_INLINE V step(V weight, V gradient, V (&states)[kMaxStates]) const {
    return moved(weight, advance<Maths>(weight, gradient, states));
  }

  // Updates the moments, and returns their quotient.
  template <class Maths, class V>
  PM_INLINE V advance(V weight, V gradient, V (&states)[kMaxStates]) const {
    gradient = terms.apply(gradient, weight);
    const V large = normal<Maths>(gradient, least_gradient);
    states[0] = normal<Maths>(beta1 * states[0] + (1 - beta1) * gradient, least_moment);
    states[1] = beta2 * states[1] + (1 - beta2) * large * large;
    if constexpr (std::is_same_v<S, float>) states[1] = states[1] < least_moment ? V{} : states[1];
    if constexpr (kAmsGrad) states[2] = states[2] > states[1] ? states[2] : states[1];
    return states[0] / (Maths::sqrt(states[kStates - 1]) + epsilon);
  }

  template <class V>
  PM_INLINE V moved(V weight, V quotient) const {
    return weight - decay * weight - rate * quotient;
  }

  // Once for each row, after all of its chunks.
  PM_INLINE static void finish(const UpdateRow& row) {
    S& first = *reinterpret_cast<S*>(row.powers[0]);
    const S beta1 = row.settings.beta1;
    first = row.is_dithered() ? counted_on(first, beta1) : first * beta1;
    if (!row.is_matrix) *reinterpret_cast<S*>(row.powers[1]) *= S(row.settings.beta2);
  }

  template <class Maths, class V>
  PM_INLINE static V normal(V value, S least) {
    if constexpr (std::is_same_v<S, float>) return Maths::zero_below(value, least);
    return value;
  }
};

struct OnPieces {
  static constexpr int kStates = 0;
  static constexpr bool kTakesPieces = true;

  PM_INLINE static void finish(const UpdateRow&) {}
};

// Sets the piece's flag if one of these elements of its gradient is not zero, which is mostly the
// first. Threads can only store the same value, so their order does not matter.
PM_INLINE void flag_gradient(const UpdateRow& row, const Piece& piece, int64_t begin, int64_t end,
                             int stride) {
  bool found = false;
  with_type(row.gradient_type, [&](auto value) {
    for (int64_t index = begin; index < end && piece.flag_count && !found; index += stride) {
      memcpy(&value, row.gradient + piece.source.at(index) * sizeof(value), sizeof(value));
      found = widen(value) != 0;
    }
  });
  const auto set = [&](auto one) {
    auto* flag = reinterpret_cast<decltype(one)*>(row.weight) + piece.first_flag;
#ifdef __CUDA_ARCH__
    *flag = one;
#else
    __atomic_store(flag, &one, __ATOMIC_RELAXED);
#endif
  };
  if (found) row.weight_type == DType::kFloat64 ? set(1.0) : set(1.0f);
}

// Whether a matrix has flags, and none of them is set.
PM_INLINE bool is_idle(const UpdateRow& row, const Piece& piece) {
  const int width = size_of(row.gradient_type);
  for (int64_t index = 0; index < piece.flag_count * width; ++index) {
    if (row.gradient[piece.first_flag * width + index]) return false;
  }
  return piece.flag_count > 0;
}

constexpr double kIdle = -1;  // in place of the sum of a matrix's squares

// Its "weight" is a buffer, and takes what is to be orthogonalised.
template <class S>
struct Momentum : OnPieces {
  static constexpr int kStates = 1;
  Factor<S> factor;
  S momentum, rest;
  bool nesterov;

  PM_INLINE static Momentum of(const UpdateRow& row, double, double factor) {
    const Settings& own = row.settings;
    return {{},
            Factor<S>::of(row.clipped ? factor : 1),
            S(own.beta1),
            S(1 - own.beta1),
            own.nesterov != 0};
  }

  template <class Maths, class V>
  PM_INLINE V step(V, V gradient, V (&states)[kMaxStates]) const {
    const V added = rest * factor.times(gradient);
    // The least subnormal would never decay.
    states[0] =
        AdamFamily<S, false>::template normal<Maths>(momentum * states[0] + added, 0x1p-126);
    return nesterov ? momentum * states[0] + added : states[0];
  }
};

// Between two buffers. Its factor is the sum of the piece's squares, so 1 makes it a copy.
// An idle matrix becomes zeros, even if its source was never written.
template <class S>
struct Normalise : OnPieces {
  Factor<S> factor;
  S shift;
  bool clears;

  PM_INLINE static Normalise of(const UpdateRow& row, double, double squares) {
    const double factor = squares <= 0 ? 1 : 1 / sqrt(squares);
    return {{}, Factor<S>::of(factor), S(row.settings.shift), squares == kIdle};
  }

  template <class Maths, class V>
  PM_INLINE V step(V, V source, V (&)[kMaxStates]) const {
    return clears ? V{} : factor.times(source) + shift;
  }
};

// Its "gradient" is an orthogonalised matrix.
template <class S>
struct Move : OnPieces {
  S rate, decay;

  PM_INLINE static Move of(const UpdateRow& row, double rate, double) {
    rate *= row.settings.rate_scale;
    return {{}, S(rate * row.settings.update_scale), S(rate * row.settings.decay)};
  }

  template <class Maths, class V>
  PM_INLINE V step(V weight, V direction, V (&)[kMaxStates]) const {
    return weight - decay * weight - rate * direction;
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
  if (rule == UpdateRule::kAmsGrad)
    return body(Functors<AdamFamily<float, true>, AdamFamily<double, true>>{});
  if (rule == UpdateRule::kMomentum) return body(Functors<Momentum<float>, Momentum<double>>{});
  if (rule == UpdateRule::kNormalise) return body(Functors<Normalise<float>, Normalise<double>>{});
  return body(Functors<Move<float>, Move<double>>{});
}

}  // namespace paddle_moe
