#if defined(__x86_64__)
#include <immintrin.h>

#include "cpu/loops.h"

namespace paddle_moe::cpu {
namespace {

struct Avx2 {
  using F = float __attribute__((vector_size(32)));
  using U = uint32_t __attribute__((vector_size(32)));
  using I = int32_t __attribute__((vector_size(32)));
  using H = uint16_t __attribute__((vector_size(32)));
  using D = double __attribute__((vector_size(32)));

  static U load_u16(const char* data) { return U(_mm256_cvtepu16_epi32(load_raw<__m128i>(data))); }
  static void store_u16(char* data, U bits) {
    const auto all = __m256i(bits);
    store_raw(data,
              _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
  }
  static U blend_u16(U low, U high) {
    return U(_mm256_blend_epi16(__m256i(low), __m256i(high), 0xaa));
  }
  static F load_float16(const char* data) { return _mm256_cvtph_ps(load_raw<__m128i>(data)); }
  static void store_float16(char* data, F value) {
    store_raw(data, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
  static D low(F value) { return _mm256_cvtps_pd(_mm256_castps256_ps128(value)); }
  static D high(F value) { return _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1)); }
  static D load_widened(const char* data) { return _mm256_cvtps_pd(load_raw<__m128>(data)); }
  static D multiply_add(D a, D b, D c) { return _mm256_fmadd_pd(a, b, c); }
  static bool any(I mask) { return _mm256_movemask_ps(F(mask)); }
  static bool any(H mask) { return _mm256_movemask_epi8(__m256i(mask)); }
  static F sqrt(F value) { return _mm256_sqrt_ps(value); }
  static D sqrt(D value) { return _mm256_sqrt_pd(value); }
};

}  // namespace

const Variant kAvx2 = make_variant<Avx2>("avx2");

}  // namespace paddle_moe::cpu
#endif
