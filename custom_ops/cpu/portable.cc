#include "cpu/loops.h"

namespace paddle_moe::cpu {
namespace {

// No intrinsics: the compiler maps these vectors to SSE2, NEON or whatever the target has.
struct Portable {
  using F = float __attribute__((vector_size(16)));
  using U = uint32_t __attribute__((vector_size(16)));
  using I = int32_t __attribute__((vector_size(16)));
  using H = uint16_t __attribute__((vector_size(16)));
  using D = double __attribute__((vector_size(16)));
  using U16 = uint16_t __attribute__((vector_size(8)));

  static U load_u16(const char* data) { return __builtin_convertvector(load_raw<U16>(data), U); }
  static void store_u16(char* data, U bits) { store_raw(data, __builtin_convertvector(bits, U16)); }
  static U blend_u16(U low, U high) { return (low & 0xffffu) | (high & 0xffff0000u); }
  static F load_float16(const char* data) { return from_float16<F>(load_u16(data)); }
  static void store_float16(char* data, F value) { store_u16(data, to_float16<U>(value)); }
  static D low(F value) { return D{value[0], value[1]}; }
  static D high(F value) { return D{value[2], value[3]}; }
  static D load_widened(const char* data) {
    return D{load_raw<float>(data), load_raw<float>(data + sizeof(float))};
  }
  static D multiply_add(D a, D b, D c) { return a * b + c; }
  static bool any(I mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
  static bool any(H mask) { return any(I(mask)); }
  static F sqrt(F x) { return F{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
  static D sqrt(D x) { return D{std::sqrt(x[0]), std::sqrt(x[1])}; }
};

}  // namespace

const Variant kPortable = make_variant<Portable>("portable");

}  // namespace paddle_moe::cpu
