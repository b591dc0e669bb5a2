// Compact state: an fp32 master weight as its bfloat16 weight and a remainder, and moments in
// bfloat16. F is float or a vector of floats, and U holds as many uint32_t.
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

// Added to a master weight's bits, it leaves the nearest weight in the upper half, with ties away
// from zero. The master's own lower half is then the signed remainder.
constexpr uint32_t kHalfUnit = 0x8000;

// Added to a moment's bits, it rounds that up or down in proportion. Rounded to nearest, a second
// moment could not fall, since a decay by 0.999 is under half an ulp.
//
// It is a hash of the gradient's element, plus the step's offset. A hash of the moments would let
// one rounding steer the next, which biases them. The hash must not be linear in the bits, or a
// gradient that drifts at the right speed would cancel the offset, and always round the same way.
template <class U, class F>
PM_INLINE U dither(F gradient, uint32_t offset) {
  const U hash = bit_cast<U>(gradient) * (2 * 0x2c1b3c6du);  // -0 is as 0
  return (hash * (hash >> 16) + offset) >> 16;
}

// Multiples of the golden ratio, which under a steady gradient, or none, are more even than chance.
// Each run of 16 comes in an order of its own, or the roundings of a gradient that alternates
// between two values would depend on each other.
PM_INLINE uint32_t dither_offset(uint32_t step) {
  uint32_t order = ((step >> 4) + 1) * 0x85ebca6bu;
  order = (order ^ order >> 15) * 0xc2b2ae35u;
  order ^= order >> 16;
  return ((step & ~15u) | ((step * (order | 1) + (order >> 8)) & 15)) * 0x9e3779b9u;
}

// The step's number is the bits of beta1's power, so it needs no state that Paddle's Adam lacks.
// Once that power is too small to matter it would end at a fixed value, so it counts on instead.
PM_INLINE float counted_on(float power, float beta) {
  if (power >= 0x1p-64f) return power * beta;
  return bit_cast<float>(0x10000000u | ((bit_cast<uint32_t>(power) + 1) & 0x07ffffffu));
}

}  // namespace paddle_moe
