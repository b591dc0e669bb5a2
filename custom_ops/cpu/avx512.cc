#if defined(__x86_64__)
#include <immintrin.h>

#include "cpu/loops.h"

namespace paddle_moe::cpu {
namespace {

struct Avx512 {
  using F = float __attribute__((vector_size(64)));
  using U = uint32_t __attribute__((vector_size(64)));
  using I = int32_t __attribute__((vector_size(64)));
  using H = uint16_t __attribute__((vector_size(32)));
  using D = double __attribute__((vector_size(64)));

  static U load_u16(const char* data) { return U(_mm512_cvtepu16_epi32(load_raw<__m256i>(data))); }
  static void store_u16(char* data, U bits) {
    store_raw(data, _mm512_cvtepi32_epi16(__m512i(bits)));
  }
  static U blend_u16(U low, U high) { return (low & 0xffffu) | (high & 0xffff0000u); }
  static F load_float16(const char* data) { return _mm512_cvtph_ps(load_raw<__m256i>(data)); }
  static void store_float16(char* data, F value) {
    store_raw(data, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
  static D low(F value) { return _mm512_cvtps_pd(_mm512_castps512_ps256(value)); }
  static D high(F value) {
    return _mm512_cvtps_pd(__m256(_mm512_extractf64x4_pd(__m512d(value), 1)));
  }
  static D load_widened(const char* data) { return _mm512_cvtps_pd(load_raw<__m256>(data)); }
  static D multiply_add(D a, D b, D c) { return _mm512_fmadd_pd(a, b, c); }
  static bool any(I mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }
  static bool any(H mask) { return _mm256_movemask_epi8(__m256i(mask)); }
  static F sqrt(F value) { return _mm512_sqrt_ps(value); }
  static D sqrt(D value) { return _mm512_sqrt_pd(value); }
};

}  // namespace

const Variant kAvx512 = make_variant<Avx512>("avx512");

}  // namespace paddle_moe::cpu
#endif
