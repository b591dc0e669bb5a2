// The optimizer loop over one chunk, for any Isa (see vectors.h) and any functor (see update.h).
#pragma once

#include "core/plan.h"
#include "core/update.h"
#include "cpu/vectors.h"

namespace paddle_moe::cpu {

template <class Isa>
class UpdateLoops {
  // Types are values here. Where a caller passes constants, inlining leaves a loop with no tests.
  struct Types {
    DType weight, gradient, state;
    bool master, weight_leads = false;
  };

  struct Arrays {
    char *weight, *master, *gradient, *states[kMaxStates];
  };

  template <class S>
  static PM_INLINE auto load_as(DType dtype, const char* array, int index) {
    if constexpr (std::is_same_v<S, float>) {
      if (dtype == DType::kBFloat16) return load<Isa, BFloat16>(array + 2 * index);
      if (dtype == DType::kFloat16) return load<Isa, Float16>(array + 2 * index);
    }
    return load<Isa, S>(array + sizeof(S) * index);
  }

  template <class S, class V>
  static PM_INLINE void store_as(DType dtype, char* array, int index, V value) {
    if constexpr (std::is_same_v<S, float>) {
      if (dtype == DType::kBFloat16) return store<Isa, BFloat16>(array + 2 * index, value);
      if (dtype == DType::kFloat16) return store<Isa, Float16>(array + 2 * index, value);
    }
    store<Isa, S>(array + sizeof(S) * index, value);
  }

  // The master, but the weight's own value wherever the master does not round to that.
  template <class F>
  static PM_INLINE F led_by(F own, F master, DType dtype) {
    if (dtype == DType::kBFloat16) {
      // Less than half a unit apart is the rule, and takes no rounding to see.
      using U = typename Isa::U;
      const typename Isa::I apart = U(master) - U(own) + 0x7fff >= 0xffff;
      if (__builtin_expect(!Isa::any(apart), true)) return master;
    }
    char rounded[sizeof(F)];
    store_as<float>(dtype, rounded, 0, master);
    return own == load_as<float>(dtype, rounded, 0) ? master : own;
  }

  // `count` is a multiple of the vector's width.
  template <class S, class Functor>
  static PM_INLINE void loop(const Functor functor, const Arrays arrays, const Types types,
                             int count) {
    for (int index = 0; index < count; index += kLanes<Isa, S>) {
      auto weight = types.master ? load_as<S>(DType::kFloat32, arrays.master, index)
                                 : load_as<S>(types.weight, arrays.weight, index);
      if constexpr (std::is_same_v<S, float>) {
        if (types.weight_leads)
          weight = led_by(load_as<S>(types.weight, arrays.weight, index), weight, types.weight);
      }
      decltype(weight) states[kMaxStates];
#pragma GCC unroll 3
      for (int state = 0; state < Functor::kStates; ++state) {
        states[state] = load_as<S>(types.state, arrays.states[state], index);
      }
      weight = functor.template step<Isa>(
          weight, load_as<S>(types.gradient, arrays.gradient, index), states);
#pragma GCC unroll 3
      for (int state = 0; state < Functor::kStates; ++state) {
        store_as<S>(types.state, arrays.states[state], index, states[state]);
      }
      if (types.master) store_as<S>(DType::kFloat32, arrays.master, index, weight);
      store_as<S>(types.weight, arrays.weight, index, weight);
    }
  }

  template <class S, class Functor>
  static __attribute__((noinline)) void loop_for(const Functor& functor, const Arrays& arrays,
                                                 Types types, int count) {
    constexpr DType kFloat = DType::kFloat32, kBFloat = DType::kBFloat16, kHalf = DType::kFloat16;
    if (std::is_same_v<S, float> && types.state == kFloat) {
      const auto is = [&](DType weight, DType gradient) {
        const bool is_led = types.master && types.weight_leads;
        return types.weight == weight && types.gradient == gradient && (weight == kFloat || is_led);
      };
      if (is(kFloat, kFloat))
        return loop<S>(functor, arrays, {kFloat, kFloat, kFloat, false}, count);
      if (is(kBFloat, kFloat))
        return loop<S>(functor, arrays, {kBFloat, kFloat, kFloat, true, true}, count);
      if (is(kBFloat, kBFloat))
        return loop<S>(functor, arrays, {kBFloat, kBFloat, kFloat, true, true}, count);
      if (is(kHalf, kFloat))
        return loop<S>(functor, arrays, {kHalf, kFloat, kFloat, true, true}, count);
      if (is(kHalf, kHalf))
        return loop<S>(functor, arrays, {kHalf, kHalf, kFloat, true, true}, count);
    }
    loop<S>(functor, arrays, types, count);
  }

  template <class S, class Functor>
  static void update_as(const UpdateRow& row, const Chunk& chunk, double rate, double factor) {
    const Functor functor = Functor::of(row, rate, factor);
    const Types types{row.weight_type, row.gradient_type, row.state_type, row.master != nullptr,
                      row.weight_leads};
    // Gives each of the row's arrays, from element `begin` on, to place(number, address, width).
    const auto arrays_at = [&](int64_t begin, auto place) {
      const auto at = [&](int number, char* array, DType dtype) {
        return array ? place(number, array + begin * size_of(dtype), size_of(dtype)) : nullptr;
      };
      return Arrays{at(0, row.weight, types.weight),
                    at(1, row.master, DType::kFloat32),
                    at(2, row.gradient, types.gradient),
                    {at(3, row.states[0], types.state), at(4, row.states[1], types.state),
                     at(5, row.states[2], types.state)}};
    };
    const int rest = chunk.count % kLanes<Isa, S>, whole = chunk.count - rest;
    loop_for<S>(functor, arrays_at(chunk.begin, [](int, char* data, int) { return data; }), types,
                whole);
    if (rest == 0) return;

    char padded[3 + kMaxStates][sizeof(typename Isa::F)] = {};
    const Arrays copies = arrays_at(chunk.begin + whole, [&](int number, char* data, int width) {
      return static_cast<char*>(memcpy(padded[number], data, rest * width));
    });
    loop_for<S>(functor, copies, types, kLanes<Isa, S>);
    arrays_at(chunk.begin + whole, [&](int number, char* data, int width) {
      return padded[number] == copies.gradient
                 ? data
                 : static_cast<char*>(memcpy(data, padded[number], rest * width));
    });
  }

 public:
  static void update(UpdateRule rule, const UpdateRow& row, const Chunk& chunk, double rate,
                     double factor) {
    with_rule(rule, [&](auto functors) {
      using Both = decltype(functors);
      if (row.weight_type == DType::kFloat64) {
        update_as<double, typename Both::InDouble>(row, chunk, rate, factor);
      } else {
        update_as<float, typename Both::InFloat>(row, chunk, rate, factor);
      }
    });
  }
};

}  // namespace paddle_moe::cpu
