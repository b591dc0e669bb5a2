// What SwiGLU experts do to one row of floats between their matmuls, for any Isa (see vectors.h):
// silu(gate) * up * share, its gradients, and the sum of results. Paddle's CPU kernel is scalar.
#pragma once

#include "cpu/variants.h"
#include "cpu/vectors.h"

namespace paddle_moe::cpu {

template <class Isa>
class SwigluLoops {
  using F = typename Isa::F;
  using U = typename Isa::U;
  static constexpr int kWidth = kLanes<Isa, float>;
  static constexpr int kLine = kCacheLine / sizeof(float);

  static PM_INLINE F sigmoid(F x) {
    constexpr float kLeast = -87, kRounder = 0x1.8p23f;
    const F negative = x < 0 ? x : -x, bounded = negative < kLeast ? F{} + kLeast : negative;
    // e^bounded = 2^whole * e^rest, with ln 2 in two parts so that the first product is exact.
    const F shifted = bounded * 0x1.715476p0f + kRounder, whole = shifted - kRounder;
    const F rest = bounded - whole * 0x1.62ep-1f - whole * 0x1.0bfbe8p-15f;
    F series = rest * (1.f / 5040) + 1.f / 720;
    for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
      series = series * rest + term;
    const F power = negative < kLeast ? F{} : series * F((U(shifted) + 127) << 23);
    return (x < 0 ? power : F{} + 1) / (power + 1);
  }

  static PM_INLINE F read(const float* at, int64_t count) {
    if (count >= kWidth) return load_raw<F>(at);
    F value = {};
    memcpy(&value, at, count * sizeof(float));
    return value;
  }

  static PM_INLINE void write(float* at, int64_t count, F value) {
    count >= kWidth ? store_raw(at, value) : void(memcpy(at, &value, count * sizeof(float)));
  }

 public:
  static void forward(SwigluRow row, float* result) {
    for (int64_t at = 0; at < row.width; at += kWidth) {
      const int64_t left = row.width - at;
      const F gate = read(row.gate_and_up + at, left);
      const F up = read(row.gate_and_up + row.width + at, left);
      write(result + at, left, gate * sigmoid(gate) * up * row.share);
    }
  }

  static float backward(SwigluRow row, const float* of_result, float* of_gate_and_up) {
    F sums[kLine / kWidth] = {};  // as many lanes for every Isa, so that all give the same bits
    for (int64_t at = 0; at < row.width; at += kWidth) {
      const int64_t left = row.width - at;
      const F gate = read(row.gate_and_up + at, left);
      const F up = read(row.gate_and_up + row.width + at, left);
      const F gradient = read(of_result + at, left), open = sigmoid(gate), silu = gate * open;
      const F shared = gradient * row.share;
      write(of_gate_and_up + at, left, shared * up * (open + silu * (1 - open)));
      write(of_gate_and_up + row.width + at, left, shared * silu);
      sums[at % kLine / kWidth] += gradient * silu * up;
    }
    float of_share = 0;
    for (int lane = 0; lane < kLine; ++lane) of_share += sums[lane / kWidth][lane % kWidth];
    return of_share;
  }

  static void add_row(const float* source, float* target, int64_t width) {
    for (int64_t at = 0; at < width; at += kWidth)
      write(target + at, width - at, read(target + at, width - at) + read(source + at, width - at));
  }
};

}  // namespace paddle_moe::cpu
