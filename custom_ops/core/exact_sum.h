// A sum of float32 magnitudes or squares with no rounding at all: one long fixed-point number.
// The square of an fp32, bf16 or fp16 value is exact in float64. Ranks all-reduce the digits, and
// the sum is rounded once, at the end.
#pragma once

#include "core/norm.h"

namespace paddle_moe {

// clip/result.py has the same three. The lowest bit is worth the square of the smallest float32,
// and the highest leaves room for more squares of the largest than any model has.
constexpr int kDigits = 21;
constexpr int kDigitBits = 32;  // so that the digits of 2^21 ranks add up exactly in float64
constexpr int kLowestExponent = -298;

PM_INLINE double power_of_two(int exponent) {
  return bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// digits += value * 2^exponent, without carrying. They lie `stride` apart.
PM_INLINE void add_to_digits(int64_t* digits, int stride, int64_t value, int exponent) {
  const int position = exponent - kLowestExponent, shift = position % kDigitBits;
  int64_t* first = digits + position / kDigitBits * stride;
  const int64_t rest = value >> (kDigitBits - shift);
  first[0] += static_cast<uint32_t>(static_cast<uint64_t>(value) << shift);
  first[stride] += static_cast<uint32_t>(rest);
  first[2 * stride] += rest >> kDigitBits;
}

// The magnitude of a finite float is mantissa * 2^(field - kFieldBias).
constexpr int kFieldBias = 150, kNonFiniteField = 255;

// U is uint32_t, or a vector of them.
template <class U>
struct FloatParts {
  U field, mantissa;

  PM_INLINE static FloatParts of(U magnitude_bits) {
    const U stored = magnitude_bits >> 23, field = stored > 1u ? stored : U{} + 1u;
    return {field, magnitude_bits - ((field - 1u) << 23)};
  }
};

struct ExactSum {
  int64_t digits[kDigits];

  PM_INLINE void add(int64_t value, int exponent) { add_to_digits(digits, 1, value, exponent); }

  template <class Digit>
  PM_INLINE void add_digits(const Digit* others) {
    for (int index = 0; index < kDigits; ++index)
      digits[index] += static_cast<int64_t>(others[index]);
  }

  // Leaves kDigitBits in each digit. The methods below expect that.
  PM_INLINE void carry() {
    for (int index = 0; index + 1 < kDigits; ++index) {
      digits[index + 1] += digits[index] >> kDigitBits;
      digits[index] = static_cast<uint32_t>(digits[index]);
    }
  }

  // For the sum of one chunk.
  PM_INLINE ExactSum times(int64_t factor) const {
    constexpr int kPartBits = 21;
    ExactSum product{};
    for (int bit = 0; factor > 0; bit += kPartBits, factor >>= kPartBits) {
      for (int index = 0; index < kDigits; ++index) {
        if (digits[index] == 0) continue;
        product.add(digits[index] * (factor % (1 << kPartBits)),
                    kLowestExponent + index * kDigitBits + bit);
      }
    }
    product.carry();
    return product;
  }

  // To the nearest float64, and to the even one in a tie.
  PM_INLINE double rounded() const {
    int top = kDigits - 1;
    while (top >= 0 && digits[top] == 0) --top;
    if (top < 0) return 0;
    const uint64_t second = top > 0 ? digits[top - 1] : 0, third = top > 1 ? digits[top - 2] : 0;
    const int spare = 1054 - (bit_cast<uint64_t>(static_cast<double>(digits[top])) >> 52);
    uint64_t leading = (static_cast<uint64_t>(digits[top]) << kDigitBits | second) << spare;
    leading |= third >> (kDigitBits - spare);
    // Any bit further down breaks a tie, and one in the last of these 64 places does the same.
    leading |= static_cast<uint32_t>(third << spare) != 0;
    for (int index = 0; index < top - 2; ++index) leading |= digits[index] != 0;
    return static_cast<double>(leading) *
           power_of_two(kLowestExponent + (top - 1) * kDigitBits - spare);
  }
};

}  // namespace paddle_moe
