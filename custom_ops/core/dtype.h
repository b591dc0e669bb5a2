// The four element types, and conversions that work on scalars and on GCC vectors alike.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

// Always inlined, so that a copy built for AVX-512 is never linked into the portable loops.
#if defined(__CUDACC__)
#define PM_INLINE __host__ __device__ __forceinline__
#else
#define PM_INLINE inline __attribute__((always_inline))
#endif

namespace paddle_moe {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

PM_INLINE int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// Calls `body` with a value of the element type.
template <class Body>
PM_INLINE auto with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat16) return body(Float16{});
  return body(double{});
}

template <class To, class From>
PM_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Below, F is float or a vector of floats, and U holds as many uint32_t.

template <class F, class U>
PM_INLINE F from_bfloat16(U bits) {
  return bit_cast<F>(U(bits << 16));
}

template <class U, class F>
PM_INLINE U to_bfloat16(F value) {
  const U bits = bit_cast<U>(value);
  const U nearest_even = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return value != value ? U{} + 0x7fc0u : nearest_even;
}

template <class F, class U>
PM_INLINE F from_float16(U bits) {
  const U magnitude = (bits & 0x7fffu) << 13;
  const U finite = bit_cast<U>(bit_cast<F>(magnitude) * 0x1p112f);
  const U unsigned_bits = magnitude >= 0x0f800000u ? magnitude | 0x7f800000u : finite;
  return bit_cast<F>(U(unsigned_bits | ((bits & 0x8000u) << 16)));
}

template <class U, class F>
PM_INLINE U to_float16(F value) {
  const U bits = bit_cast<U>(value);
  const U magnitude = bits & 0x7fffffffu;
  const U normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  // Beside 0.5, the last bit of a float is worth the smallest float16: the adder rounds for us.
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + 0.5f) - 0x3f000000u;
  U result = magnitude < (113u << 23) ? subnormal : normal;
  result = magnitude >= (143u << 23) ? U{} + 0x7c00u : result;
  result = magnitude > 0x7f800000u ? U{} + 0x7e00u : result;
  return result | ((bits >> 16) & 0x8000u);
}

PM_INLINE float widen(float value) { return value; }
PM_INLINE double widen(double value) { return value; }
PM_INLINE float widen(BFloat16 value) { return from_bfloat16<float, uint32_t>(value.bits); }
PM_INLINE float widen(Float16 value) {
#if defined(__CUDA_ARCH__)
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  return from_float16<float, uint32_t>(value.bits);
#endif
}

template <class T>
PM_INLINE T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
#if defined(__CUDA_ARCH__)
    Float16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
#else
    return {static_cast<uint16_t>(to_float16<uint32_t>(value))};
#endif
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(to_bfloat16<uint32_t>(value))};
  } else {
    return value;
  }
}

// A number that is either known to the host, or lies in the backend's memory.
struct Scalar {
  double value = 0;
  const void* address = nullptr;
  DType dtype = DType::kFloat64;

  PM_INLINE double get() const {
    if (!address) return value;
    if (dtype == DType::kFloat64) return *static_cast<const double*>(address);
    if (dtype == DType::kFloat32) return *static_cast<const float*>(address);
    if (dtype == DType::kFloat16) return widen(*static_cast<const Float16*>(address));
    return widen(*static_cast<const BFloat16*>(address));
  }
};

// Likewise, a truth value.
struct Flag {
  bool value = false;
  const bool* address = nullptr;

  PM_INLINE bool get() const { return address ? *address : value; }
};

}  // namespace paddle_moe
