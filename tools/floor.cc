// Bare loops with the memory traffic of a clip and of an AdamW step, and next to no arithmetic.
#include <cstdint>

#define ARRAY(type, name) type* __restrict name

extern "C" {

uint32_t read_all(ARRAY(const uint32_t, data), int64_t count) {
  uint32_t seen = 0;
  for (int64_t i = 0; i < count; ++i) seen |= data[i];
  return seen;
}

void rewrite_all(ARRAY(uint32_t, data), int64_t count) {
  for (int64_t i = 0; i < count; ++i) data[i] += 1;
}

void step(ARRAY(const uint32_t, gradient), ARRAY(uint32_t, weight), ARRAY(uint32_t, first),
          ARRAY(uint32_t, second), int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    weight[i] += (first[i] += gradient[i]) ^ (second[i] -= gradient[i]);
}

void step_with_master(ARRAY(const uint16_t, gradient), ARRAY(uint32_t, master),
                      ARRAY(uint32_t, first), ARRAY(uint32_t, second), ARRAY(uint16_t, weight),
                      int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    weight[i] = master[i] += (first[i] += gradient[i]) ^ (second[i] -= gradient[i]);
  }
}
}
