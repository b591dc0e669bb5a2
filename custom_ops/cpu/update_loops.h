// The optimizer loop over one chunk, for any Isa (see vectors.h) and any functor (see update.h).
#pragma once

#include "core/plan.h"
#include "core/update.h"
#include "cpu/compact_loop.h"
#include "cpu/vectors.h"

namespace paddle_moe::cpu {

template <class Isa>
class UpdateLoops {
  using F = typename Isa::F;
  using U = typename Isa::U;

  using Maths = UpdateMaths<Isa>;
  using Arrays = UpdateArrays;

  // Types are values here. Where a caller passes constants, inlining leaves a loop with no tests.
  struct Types {
    DType weight, gradient, state;
    bool master, follows_weight = false, has_remainder = false;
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

  // The master weight, but the weight's own value wherever the master does not round to that.
  static PM_INLINE F led_by(F own, F master, DType dtype) {
    if (dtype == DType::kBFloat16) {
      // A tie may have gone either way, as compact state rounds it away from zero.
      const typename Isa::I apart = U(master) - U(own) + 0x8000 > 0x10000;
      return __builtin_expect(Isa::any(apart), false) ? apart ? own : master : master;
    }
    char rounded[sizeof(F)];
    store_as<float>(dtype, rounded, 0, master);
    return own == load_as<float>(dtype, rounded, 0) ? master : own;
  }

  template <class S>
  static PM_INLINE auto load_weight(const Arrays& arrays, const Types& types, int index) {
    if constexpr (std::is_same_v<S, float>) {
      const auto own = [&] { return load_as<S>(types.weight, arrays.weight, index); };
      if (types.has_remainder) return joined(own(), Isa::load_u16(arrays.master + 2 * index));
      if (types.master) {
        const F master = load_as<S>(DType::kFloat32, arrays.master, index);
        return types.follows_weight ? led_by(own(), master, types.weight) : master;
      }
    }
    return load_as<S>(types.weight, arrays.weight, index);
  }

  template <class S, class V>
  static PM_INLINE void store_weight(const Arrays& arrays, const Types& types, int index,
                                     V weight) {
    if constexpr (std::is_same_v<S, float>) {
      if (types.has_remainder) {
        const U bits = carry_safe<U>(weight);
        Isa::store_u16(arrays.master + 2 * index, bits & 0xffffu);
        return Isa::store_u16(arrays.weight + 2 * index, (bits + kHalfUnit) >> 16);
      }
      if (types.master) store_as<S>(DType::kFloat32, arrays.master, index, weight);
    }
    store_as<S>(types.weight, arrays.weight, index, weight);
  }

  // `count` is a multiple of the vector's width.
  template <class S, class Functor>
  static PM_INLINE void loop(const Functor functor, const Arrays arrays, const Types types,
                             uint32_t offset, int first, int count) {
    for (int index = first; index < count; index += kLanes<Isa, S>) {
      auto weight = load_weight<S>(arrays, types, index);
      const auto gradient = load_as<S>(types.gradient, arrays.gradient, index);
      decltype(weight) states[kMaxStates];
#pragma GCC unroll 3
      for (int state = 0; state < Functor::kStates; ++state) {
        states[state] = load_as<S>(types.state, arrays.states[state], index);
      }
      weight = functor.template step<Maths>(weight, gradient, states);
#pragma GCC unroll 3
      for (int state = 0; state < Functor::kStates; ++state) {
        if constexpr (std::is_same_v<S, float>) {
          if (types.state == DType::kBFloat16) {
            const U bits = (carry_safe<U>(states[state]) + dither<U>(gradient, offset)) >> 16;
            Isa::store_u16(arrays.states[state] + 2 * index, bits);
            continue;
          }
        }
        store_raw(arrays.states[state] + sizeof(S) * index, states[state]);
      }
      store_weight<S>(arrays, types, index, weight);
    }
  }

  template <class S, class Functor>
  static __attribute__((noinline)) void loop_for(const Functor& functor, const Arrays& arrays,
                                                 Types types, uint32_t offset, int count) {
    constexpr DType kFloat = DType::kFloat32, kBFloat = DType::kBFloat16, kHalf = DType::kFloat16;
    int done = 0;
    const auto ran = [&](Types known) __attribute__((always_inline)) {
      const bool fits = memcmp(&known, &types, sizeof(types)) == 0;
      if (fits) loop<S>(functor, arrays, known, offset, 0, count);
      return fits;
    };
    if constexpr (std::is_same_v<S, float>) {
      if (ran({kFloat, kFloat, kFloat, false})) return;
    }
    // Muon's passes are little beside its matmuls, so they get no more loops of their own.
    if constexpr (std::is_same_v<S, float> && !Functor::kTakesPieces) {
      if (ran({kBFloat, kFloat, kFloat, true, true}) ||
          ran({kBFloat, kBFloat, kFloat, true, true}) || ran({kHalf, kFloat, kFloat, true, true}) ||
          ran({kHalf, kHalf, kFloat, true, true}))
        return;
      if constexpr (Functor::kStates > 0) {
        if (ran({kFloat, kFloat, kBFloat, false})) return;
        if (types.has_remainder && types.state == kBFloat)
          done = CompactLoop<Isa, Functor>::run(functor, arrays, types.gradient, offset, count);
      }
    }
    loop<S>(functor, arrays, types, offset, done, count);
  }

  template <class S, class Functor>
  static void update_as(const UpdateRow& row, const Chunk& chunk, double rate, double factor) {
    const Functor functor = Functor::of(row, rate, factor);
    const Types types{row.weight_type,       row.gradient_type,  row.state_type,
                      row.master != nullptr, row.follows_weight, row.has_remainder};
    const uint32_t offset = row.offset_of_dither();
    // Gives each of the row's arrays, from element `begin` on, to place(number, address, width).
    const auto arrays_at = [&](int64_t begin, auto place) {
      const auto at = [&](int number, char* array, DType dtype) {
        return array ? place(number, array + begin * size_of(dtype), size_of(dtype)) : nullptr;
      };
      return Arrays{at(0, row.weight, types.weight),
                    at(1, row.master, types.has_remainder ? DType::kBFloat16 : DType::kFloat32),
                    at(2, row.gradient, types.gradient),
                    {at(3, row.states[0], types.state), at(4, row.states[1], types.state),
                     at(5, row.states[2], types.state)}};
    };
    const int rest = chunk.count % kLanes<Isa, S>, whole = chunk.count - rest;
    loop_for<S>(functor, arrays_at(chunk.begin, [](int, char* data, int) { return data; }), types,
                offset, whole);
    if (rest == 0) return;

    char padded[3 + kMaxStates][sizeof(typename Isa::F)] = {};
    const Arrays copies = arrays_at(chunk.begin + whole, [&](int number, char* data, int width) {
      return static_cast<char*>(memcpy(padded[number], data, rest * width));
    });
    loop_for<S>(functor, copies, types, offset, kLanes<Isa, S>);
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
