// Adam on compact state, for any Isa (see vectors.h). With so few bytes it is bound by arithmetic.
//
// So even and odd elements stay in their 32-bit lanes, which saves the shuffles. A block's weights
// are written only after the next block's divisions have begun. And a NaN is left to a slower way.
#pragma once

#include "core/update.h"
#include "cpu/vectors.h"

namespace paddle_moe::cpu {

struct UpdateArrays {
  char *weight, *master, *gradient, *states[kMaxStates];
};

template <class Isa>
struct UpdateMaths : Isa {
  using F = typename Isa::F;
  using U = typename Isa::U;

  static PM_INLINE F zero_below(F value, float least) {
    return F(U(value) & ~U(F(U(value) & 0x7fffffffu) < least));
  }
};

template <class Isa, class Functor>
class CompactLoop {
  using F = typename Isa::F;
  using U = typename Isa::U;
  using I = typename Isa::I;
  static constexpr int kBlock = 2 * kLanes<Isa, float>, kAhead = 256;  // elements

  struct Pair {
    F even, odd;
  };

  static PM_INLINE Pair load_pair(DType dtype, const char* array, int index) {
    __builtin_prefetch(array + size_of(dtype) * (index + kAhead));
    if (dtype == DType::kBFloat16) {
      const U bits = load_raw<U>(array + 2 * index);
      return {from_bfloat16<F>(bits), F(bits & 0xffff0000u)};
    }
    const F low = load_raw<F>(array + 4 * index), high = load_raw<F>(array + 4 * index + sizeof(F));
    U even;
    for (int lane = 0; lane < kBlock / 2; ++lane) even[lane] = 2 * lane;
    return {__builtin_shuffle(low, high, even), __builtin_shuffle(low, high, even + 1)};
  }

  static PM_INLINE void store_upper_halves(char* array, int index, U even, U odd) {
    store_raw(array + 2 * index, Isa::blend_u16(even >> 16, odd));
  }

  static PM_INLINE bool has_nan(F sum) { return __builtin_expect(Isa::any(sum != sum), false); }

  template <bool kMayBeNan>
  static PM_INLINE Pair masters(const UpdateArrays& arrays, int index) {
    const Pair own = load_pair(DType::kBFloat16, arrays.weight, index);
    __builtin_prefetch(arrays.master + 2 * (index + kAhead));
    const U rest = load_raw<U>(arrays.master + 2 * index);
    if (kMayBeNan) return {joined(own.even, U(rest & 0xffffu)), joined(own.odd, U(rest >> 16))};
    return {with_remainder(own.even, U(I(rest << 16) >> 16)),
            with_remainder(own.odd, U(I(rest) >> 16))};
  }

  static PM_INLINE void move_weights(const Functor& functor, const UpdateArrays& arrays, int index,
                                     Pair quotient) {
    Pair old = masters<false>(arrays, index);
    U even = U(functor.moved(old.even, quotient.even)),
      odd = U(functor.moved(old.odd, quotient.odd));
    if (has_nan(F(even) + F(odd))) {
      old = masters<true>(arrays, index);
      even = carry_safe<U>(functor.moved(old.even, quotient.even));
      odd = carry_safe<U>(functor.moved(old.odd, quotient.odd));
    }
    store_upper_halves(arrays.weight, index, even + kHalfUnit, odd + kHalfUnit);
    store_raw(arrays.master + 2 * index, Isa::blend_u16(even, odd << 16));
  }

  static PM_INLINE int loop(Functor functor, const UpdateArrays arrays, DType gradient_type,
                            bool is_plain, uint32_t offset, int count) {
    functor.terms.is_plain = is_plain;  // a constant here
    int index = 0;
    Pair waiting{};
    for (; index + kBlock <= count; index += kBlock) {
      const Pair gradient = load_pair(gradient_type, arrays.gradient, index);
      const Pair old = is_plain ? Pair{} : masters<true>(arrays, index);
      F even[kMaxStates], odd[kMaxStates];
#pragma GCC unroll 3
      for (int state = 0; state < Functor::kStates; ++state) {
        const Pair both = load_pair(DType::kBFloat16, arrays.states[state], index);
        even[state] = both.even, odd[state] = both.odd;
      }
      const Pair quotient{functor.template advance<UpdateMaths<Isa>>(old.even, gradient.even, even),
                          functor.template advance<UpdateMaths<Isa>>(old.odd, gradient.odd, odd)};
      if (has_nan(even[0] + odd[0])) break;  // a NaN in the gradient reaches the first moment
#pragma GCC unroll 3
      for (int state = 0; state < Functor::kStates; ++state) {
        store_upper_halves(arrays.states[state], index,
                           U(even[state]) + dither<U>(gradient.even, offset),
                           U(odd[state]) + dither<U>(gradient.odd, offset));
      }
      if (index > 0) move_weights(functor, arrays, index - kBlock, waiting);
      waiting = quotient;
    }
    if (index > 0) move_weights(functor, arrays, index - kBlock, waiting);
    return index;
  }

 public:
  // Returns how many elements it has taken.
  static __attribute__((noinline)) int run(const Functor& functor, const UpdateArrays& arrays,
                                           DType gradient, uint32_t offset, int count) {
    if (gradient == DType::kFloat16) return 0;
    if (!functor.terms.is_plain) return loop(functor, arrays, gradient, false, offset, count);
    return gradient == DType::kFloat32
               ? loop(functor, arrays, DType::kFloat32, true, offset, count)
               : loop(functor, arrays, DType::kBFloat16, true, offset, count);
  }
};

}  // namespace paddle_moe::cpu
