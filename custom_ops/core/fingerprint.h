// A checksum of an array's bits, which shows whether anything has written to it.
//
// It is the sum of the elements' terms modulo 2^32, so it may be added up in any order.
#pragma once

#include "core/dtype.h"

namespace paddle_moe {

// A backend leaves this many whole numbers, whose sum is the fingerprint.
constexpr int kFingerprintParts = 512;

// 0 for an element of 0, whatever its type.
PM_INLINE uint32_t fingerprint_term(uint64_t bits, int64_t index) {
  uint64_t mixed = bits * 0x9e3779b97f4a7c15u;
  mixed ^= mixed >> 32;
  return mixed * ((2 * static_cast<uint64_t>(index) + 1) * 0xd6e8feb86659fd93u) >> 32;
}

template <class Bits>
PM_INLINE uint32_t fingerprint_of_bits(const char* data, int64_t first, int64_t end, int64_t step) {
  uint32_t sum = 0;
  for (int64_t index = first; index < end; index += step)
    sum += fingerprint_term(reinterpret_cast<const Bits*>(data)[index], index);
  return sum;
}

struct FingerprintInput {
  const char* data;
  int64_t size;
  int width;  // of an element, in bytes

  PM_INLINE uint32_t sum(int64_t first, int64_t end, int64_t step) const {
    if (width == 2) return fingerprint_of_bits<uint16_t>(data, first, end, step);
    if (width == 4) return fingerprint_of_bits<uint32_t>(data, first, end, step);
    return fingerprint_of_bits<uint64_t>(data, first, end, step);
  }
};

}  // namespace paddle_moe
