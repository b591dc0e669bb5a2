// Loads and stores of each element type as vectors, on top of a few primitives of an Isa:
//   F, U, I, D                        vectors of float, uint32_t, int32_t and double, equally wide
//   H                                 a vector of up to 16 uint16_t
//   load_u16, store_u16               16-bit integers to and from U
//   blend_u16                         the lower half of each lane of one U, and the upper of
//   another load_float16, store_float16       float16 to and from F low, high half of an F as a D
//   load_widened                      as many floats as a D
//   multiply_add                      of D, where the product is exact, so that fusing is optional
//   any                               whether a lane of an I or an H is set
//   sqrt                              of F and of D
#pragma once

#include "core/dtype.h"

namespace paddle_moe::cpu {

template <class V>
PM_INLINE V load_raw(const void* data) {
  V value;
  memcpy(&value, data, sizeof(V));
  return value;
}

template <class V>
PM_INLINE void store_raw(void* data, V value) {
  memcpy(data, &value, sizeof(V));
}

template <class Isa, class T>
constexpr int kLanes = sizeof(typename Isa::F) / sizeof(Wide<T>);

template <class Isa, class T>
PM_INLINE auto load(const char* data) {
  if constexpr (std::is_same_v<T, Float16>) {
    return Isa::load_float16(data);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return from_bfloat16<typename Isa::F>(Isa::load_u16(data));
  } else if constexpr (std::is_same_v<T, float>) {
    return load_raw<typename Isa::F>(data);
  } else {
    return load_raw<typename Isa::D>(data);
  }
}

template <class Isa, class T, class V>
PM_INLINE void store(char* data, V value) {
  if constexpr (std::is_same_v<T, Float16>) {
    Isa::store_float16(data, value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    Isa::store_u16(data, to_bfloat16<typename Isa::U>(value));
  } else {
    store_raw(data, value);
  }
}

}  // namespace paddle_moe::cpu
