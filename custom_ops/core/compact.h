// Compact state: a master as its bfloat16 weight and a remainder, and moments in bfloat16.
// F is float or a vector of floats, and U holds as many uint32_t.
#pragma once

#include "core/dtype.h"

namespace paddle_moe {

// `remainder` has its sign extended.
template <class F, class U>
PM_INLINE F with_remainder(F weight, U remainder) {
  return bit_cast<F>(U(bit_cast<U>(weight) + remainder));
}

// A zero or an infinity that was set by hand would make a NaN with the remainder's 16 bits.
template <class F, class U>
PM_INLINE F joined(F weight, U remainder) {
  const F master = with_remainder(weight, U((remainder ^ 0x8000u) - 0x8000u));
  return master == master ? master : weight;
}

// The bits of a float, with a NaN from which no carry can run into the sign.
template <class U, class F>
PM_INLINE U carry_safe(F value) {
  return value != value ? U{} + 0x7fc00000u : bit_cast<U>(value);
}

// Added to a master's bits, it leaves the nearest weight in the upper half, with ties away from
// zero. The master's own lower half is then the signed remainder.
constexpr uint32_t kHalfUnit = 0x8000;

// Added to a moment's bits, it rounds that up or down in proportion. Rounded to nearest, a second
// moment could not fall, since a decay by 0.999 is under half a unit.
//
// It is a hash of the gradient's element, plus the step's number times the golden ratio. Under a
// steady gradient, or none, that sequence is more even than chance. A hash of the moments would
// let one rounding steer the next, which biases them.
template <class U, class F>
PM_INLINE U dither(F gradient, uint32_t step) {
  return (bit_cast<U>(gradient) * (2 * 0x2c1b3c6du) + step * 0x9e3779b9u) >> 16;  // -0 is as 0
}

// The step's number is the bits of beta1's power, so it needs no state that Paddle's Adam lacks.
// Once that power is too small to matter it would end at a fixed value, so it counts on instead.
PM_INLINE float counted_on(float power, float beta) {
  if (power >= 0x1p-64f) return power * beta;
  return bit_cast<float>(0x10000000u | ((bit_cast<uint32_t>(power) + 1) & 0x07ffffffu));
}

}  // namespace paddle_moe
