// The norm and scale loops over one chunk, for any Isa (see vectors.h).
#pragma once

#include "core/norm.h"
#include "cpu/copy_scale_add_loops.h"
#include "cpu/exact_loops.h"
#include "cpu/swiglu_loops.h"
#include "cpu/update_loops.h"
#include "cpu/variants.h"
#include "cpu/vectors.h"

namespace paddle_moe::cpu {

template <class Isa>
class Loops {
  using F = typename Isa::F;
  using U = typename Isa::U;
  using I = typename Isa::I;
  using D = typename Isa::D;

  // Every Isa sums in the same 32 float lanes and 16 double lanes, however many registers that
  // takes, and none fuses a multiply with an add. That is why all give the same bits.
  static constexpr int kFloatLanes = 32;
  static constexpr int kDoubleLanes = 16;
  static constexpr int kWidth = kLanes<Isa, float>;
  static constexpr int kRegisters = kFloatLanes / kWidth;
  // Nine roundings in float at the most, 5.4e-7, before a sum moves to double.
  static constexpr int kRun = 8 * kFloatLanes;

  // A core draws a fifth more from memory through four sequential streams than through one, so a
  // chunk is read as four quarters side by side.
  static constexpr int kStreams = 4;

  // Squares are taken this much larger, which changes no digit. Those of gradients from 1e-25 to
  // 1e9 are then neither subnormal, which is slow, nor in need of double.
  template <class T, Order kOrder>
  static constexpr float kLift = kOrder == Order::kL2 && !std::is_same_v<T, Float16> ? 0x1p64f : 1;

  template <Order kOrder>
  static PM_INLINE double fold(double (&lanes)[kDoubleLanes]) {
#pragma GCC unroll 4
    for (int half = kDoubleLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) {
        lanes[lane] = combine(kOrder, lanes[lane], lanes[lane + half]);
      }
    }
    return lanes[0];
  }

  // Calls `body` on each run of `kCount` elements, the last one padded with zeros.
  template <class T, int kCount, class Body>
  static PM_INLINE void for_each_run(const char* data, int count, Body body) {
    constexpr int kBytes = kCount * sizeof(T);
    char padded[kBytes];
    for (; count > 0; count -= kCount, data += kBytes) {
      if (count < kCount) {
        memset(padded, 0, kBytes);
        data = static_cast<const char*>(memcpy(padded, data, count * sizeof(T)));
      }
      body(data);
    }
  }

  template <class T, Order kOrder>
  static double measure_in_double(const char* data, int count) {
    double lanes[kDoubleLanes] = {};
    for_each_run<T, kDoubleLanes>(data, count, [&](const char* run) {
#pragma GCC unroll 1  // left as a loop, which the compiler vectorises
      for (int lane = 0; lane < kDoubleLanes; ++lane) {
        const double value = widen(load_raw<T>(run + lane * sizeof(T)));
        lanes[lane] = combine(kOrder, lanes[lane], term(kOrder, value));
      }
    });
    return fold<kOrder>(lanes);
  }

  // Magnitudes are ordered like their bits, with NaN above infinity.
  template <class T>
  static double largest_magnitude(const char* data, int count) {
    I largest{};
    for_each_run<T, kWidth>(data, count, [&](const char* run) {
      const I bits = bit_cast<I>(load<Isa, T>(run)) & INT32_MAX;
      largest = bits > largest ? bits : largest;
    });
    int32_t bits = 0;
    for (int lane = 0; lane < kWidth; ++lane) bits = largest[lane] > bits ? largest[lane] : bits;
    return bit_cast<float>(bits);
  }

  // Of bfloat16, the even elements and then the odd: in their 32-bit lanes they need no shuffle.
  template <class T>
  static PM_INLINE F register_of(const char* piece, int index) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const U pairs = load_raw<U>(piece + index % (kRegisters / 2) * sizeof(U));
      return bit_cast<F>(U(index < kRegisters / 2 ? pairs << 16 : pairs & 0xffff0000u));
    } else {
      return load<Isa, T>(piece + index * kWidth * sizeof(T));
    }
  }

  // Adds up one run, whose pieces lie `stride` bytes apart.
  template <class T, Order kOrder>
  static PM_INLINE void add_run(const char* data, int stride, D (&totals)[kRegisters]) {
    F sums[kRegisters] = {};
    // Prefetchers follow a stream only if it has loads of its own, and those come in order.
#pragma GCC unroll 8
    for (int step = 0; step < kRun / kFloatLanes; ++step) {
      asm volatile("" ::: "memory");
      const char* piece =
          data + step % kStreams * stride + step / kStreams * kFloatLanes * sizeof(T);
      if constexpr (sizeof(T) == 2) __builtin_prefetch(piece + 4 * kCacheLine);
#pragma GCC unroll 8
      for (int index = 0; index < kRegisters; ++index) {
        const F value = register_of<T>(piece, index);
        sums[index] += kOrder == Order::kL2 ? value * kLift<T, kOrder> * value
                                            : bit_cast<F>(bit_cast<I>(value) & INT32_MAX);
      }
    }
    for (int index = 0; index < kRegisters / 2; ++index) {
      const F sum = sums[index] + sums[index + kRegisters / 2];
      totals[2 * index] += Isa::low(sum);
      totals[2 * index + 1] += Isa::high(sum);
    }
  }

  template <class T, Order kOrder>
  static double measure_in_float(const char* data, int count) {
    constexpr int kPiece = kRun / kStreams * sizeof(T);
    D totals[kRegisters] = {};
    const int runs = count / kRun;
    for (int run = 0; run < runs; ++run)
      add_run<T, kOrder>(data + run * kPiece, runs * kPiece, totals);
    for_each_run<T, kRun>(data + runs * kRun * sizeof(T), count % kRun,
                          [&](const char* rest) { add_run<T, kOrder>(rest, kPiece, totals); });
    double lanes[kDoubleLanes];
    memcpy(lanes, totals, sizeof(lanes));
    const double total = fold<kOrder>(lanes);
    if (float_sum_is_exact_enough(static_cast<float>(total))) return total / kLift<T, kOrder>;
    // Chunks of zeros are common in embeddings and idle experts, and cheaper to confirm than redo.
    if (total == 0 && largest_magnitude<T>(data, count) == 0) return 0;
    return measure_in_double<T, kOrder>(data, count);
  }

  template <class T, Order kOrder>
  static double measure_as(Run run) {
    const auto [data, count] = run;
    if constexpr (std::is_same_v<T, double>) {
      return measure_in_double<T, kOrder>(data, count);
    } else if constexpr (kOrder == Order::kMax) {
      return largest_magnitude<T>(data, count);
    } else {
      return measure_in_float<T, kOrder>(data, count);
    }
  }

  // The usual factor: one float, and no NaN.
  struct PlainFactor {
    float value;

    PM_INLINE F times(F elements) const { return elements * value; }
  };

  // In the upper half. With a plain factor, a NaN's lower half is zero, and so carries nothing.
  template <class AnyFactor>
  static PM_INLINE U rounded_product(U bits, AnyFactor factor) {
    const F product = factor.times(F(bits));
    if constexpr (!std::is_same_v<AnyFactor, PlainFactor>) return to_bfloat16<U>(product) << 16;
    return U(product) + 0x7fffu + (U(product) >> 16 & 1u);
  }

  template <class T, class AnyFactor>
  static PM_INLINE void scale_line(char* line, AnyFactor factor) {
    constexpr bool kInPairs = std::is_same_v<T, BFloat16>;
    constexpr int kBytes = kInPairs ? sizeof(U) : kLanes<Isa, T> * sizeof(T);
#pragma GCC unroll 8
    for (char* data = line; data < line + kCacheLine; data += kBytes) {
      if constexpr (kInPairs) {
        const U pairs = load_raw<U>(data);
        const U even = rounded_product(pairs << 16, factor);
        const U odd = rounded_product(pairs & 0xffff0000u, factor);
        store_raw(data, Isa::blend_u16(even >> 16, odd));
      } else {
        store<Isa, T>(data, factor.times(load<Isa, T>(data)));
      }
    }
  }

  template <class T, class AnyFactor>
  static void scale_as(Run run, AnyFactor factor) {
    constexpr int kStep = kCacheLine / sizeof(T);
    const int stride = run.count / (kStreams * kStep) * kCacheLine;
    for (char* line = run.data; line < run.data + stride; line += kCacheLine) {
      for (int stream = 0; stream < kStreams; ++stream)
        scale_line<T>(line + stream * stride, factor);
    }
    char* data = run.data + kStreams * stride;
    int count = run.count % (kStreams * kStep);
    for (; count >= kStep; count -= kStep, data += kCacheLine) scale_line<T>(data, factor);
    if (count == 0) return;
    char padded[kCacheLine] = {};
    memcpy(padded, data, count * sizeof(T));
    scale_line<T>(padded, factor);
    memcpy(data, padded, count * sizeof(T));
  }

 public:
  static double measure(Run run, DType dtype, Order order) {
    return with_type(dtype, [&](auto element) {
      using T = decltype(element);
      if (order == Order::kL2) return measure_as<T, Order::kL2>(run);
      if (order == Order::kL1) return measure_as<T, Order::kL1>(run);
      return measure_as<T, Order::kMax>(run);
    });
  }

  static void scale(Run run, DType dtype, double factor) {
    with_type(dtype, [&](auto element) {
      using T = decltype(element);
      const auto own = Factor<Wide<T>>::of(factor);
      if constexpr (sizeof(T) == 2) {
        if (own.second == 1 && factor == factor) return scale_as<T>(run, PlainFactor{own.first});
      }
      scale_as<T>(run, own);
    });
  }
};

template <class Isa>
constexpr Variant make_variant(const char* name) {
  return {name,
          Loops<Isa>::measure,
          add_exactly<Isa>,
          Loops<Isa>::scale,
          UpdateLoops<Isa>::update,
          CopyScaleAddLoops<Isa>::copy_scale_add,
          SwigluLoops<Isa>::forward,
          SwigluLoops<Isa>::backward,
          SwigluLoops<Isa>::add_row};
}

}  // namespace paddle_moe::cpu
