// The exact sum of one chunk, for any Isa (see vectors.h).
//
// A square is exact in float64. Adding it to a large offset rounds it to that offset's last bit,
// and what is rounded away is added to a second, smaller offset. That loses nothing for magnitudes
// in a window of some 20 binades. Where many lie outside, as in an embedding, a third offset makes
// that 41. Vectors with a value outside the window go the slow way, by integers.
// bf16 and fp16 have so few bits that the first offset alone takes most of their blocks.
#pragma once

#include "core/exact_sum.h"
#include "cpu/variants.h"
#include "cpu/vectors.h"

namespace paddle_moe::cpu {

template <class Isa, class T, int kPower>
class ExactLoop {
  using F = typename Isa::F;
  using U = typename Isa::U;
  using I = typename Isa::I;
  using D = typename Isa::D;
  using H = typename Isa::H;
  using Longs = decltype(D{} < D{});

  // A block is a piece from each of four streams, as in loops.h.
  static constexpr int kStreams = 4, kPiece = 16, kBlock = kStreams * kPiece;
  static constexpr int kWidth = kLanes<Isa, float>, kVectors = kBlock / kWidth;
  static constexpr int kAdditionBits = 8;  // a lane takes 2^8 values before it is emptied
  static constexpr int kMantissaBits = std::is_same_v<T, float>     ? 23
                                       : std::is_same_v<T, Float16> ? 10
                                                                    : 7;
  static constexpr int kAhead = 512;  // bytes

  static constexpr bool kIsHalf = sizeof(T) == 2;

  // The least bits of a bf16 or fp16 value that are worth 2^exponent or more.
  static PM_INLINE int half_bits_of(int exponent) {
    constexpr int kBias = (1 << (14 - kMantissaBits % 23)) - 1;
    const int field = exponent + kBias > 2 * kBias ? 2 * kBias + 1 : exponent + kBias;
    return field > 0 ? field << kMantissaBits
                     : 1 << (field + kMantissaBits > 0 ? field + kMantissaBits - 1 : 0);
  }

  template <int kLevels>
  class Window {
   public:
    // Vectors on each level, so that no addition waits for the one before.
    static constexpr int kSums = kLevels == 2 ? 4 : 2;
    static constexpr int kBlocks = (kSums * kWidth / 2 << kAdditionBits) / kBlock;

    // For magnitudes up to two or four times the one with those bits.
    PM_INLINE explicit Window(int32_t largest) {
      constexpr int kSpan = kLevels * kLevelBits;  // from the largest term to the last bit
      constexpr int kLeastTop = kPower == 2 ? (kLowestExponent + kSpan) / 2 : -126;
      int top = (largest >> 23) - 127 + 2;
      top = top < kLeastTop ? kLeastTop : top > 128 ? 128 : top;
      const int bottom = top - kSpan / kPower + kMantissaBits;
      top_ = (top + 127) << 23;
      below_bottom_ = bottom > -126 ? ((bottom + 127) << 23) - 1 : 0;
      term_bound_ = kPower * top;
      if constexpr (kIsHalf) {
        const int shallow = half_bits_of(top - kLevelBits / kPower + kMantissaBits);
        half_top_ = half_bits_of(top);
        below_shallow_ = shallow > 1 << kMantissaBits ? shallow - 1 : 0;
      }
      for (int level = 0; level < kLevels; ++level) {
        for (D& each : sums_[level]) each = offset(level);
      }
    }

    PM_INLINE bool is_passed_by(I largest) const { return Isa::any(largest >= top_); }

    // Subtracting 1 has put zeros, which always fit, on top.
    PM_INLINE bool holds(I largest, U smallest_less_1) const {
      return !Isa::any((largest >= top_) | (smallest_less_1 < below_bottom_));
    }

    // Whether nothing would be rounded away at the first offset.
    PM_INLINE bool is_shallow(const char* data, int stride) const {
      H largest{}, smallest_less_1 = ~H{};
#pragma GCC unroll 8
      for (size_t at = 0; at < kBlock * sizeof(T); at += sizeof(H)) {
        constexpr size_t kBytes = kPiece * sizeof(T);
        const H bits = load_raw<H>(data + at / kBytes * stride + at % kBytes) & 0x7fff,
                less_1 = bits - 1;
        largest = bits > largest ? bits : largest;
        smallest_less_1 = less_1 < smallest_less_1 ? less_1 : smallest_less_1;
      }
      return !Isa::any(H((largest >= half_top_) | (smallest_less_1 < below_shallow_)));
    }

    template <bool kIsShallow>
    PM_INLINE void add(int index, D value) {
      D& first = sums_[0][index % kSums];
      const D high = kPower == 2 ? Isa::multiply_add(value, value, first) : first + value;
      if constexpr (kIsShallow) return void(first = high);
      D rest = kPower == 2 ? Isa::multiply_add(value, value, first - high) : value + (first - high);
      first = high;
      if constexpr (kLevels == 3) {
        D& second = sums_[1][index % kSums];
        const D middle = second + rest;
        rest += second - middle;
        second = middle;
      }
      sums_[kLevels - 1][index % kSums] += rest;
    }

    // No offset has left its binade, so their bits count in units of their last.
    PM_INLINE void empty_into(ExactSum& sum) const {
#pragma GCC unroll 3
      for (int level = 0; level < kLevels; ++level) {
        Longs units{};
        for (const D& each : sums_[level]) units += Longs(each) - Longs(offset(level));
        int64_t total = 0;
        for (int lane = 0; lane < kWidth / 2; ++lane) total += units[lane];
        sum.add(total, last_bit(level));
      }
    }

   private:
    static constexpr int kLevelBits = 51 - kAdditionBits;

    PM_INLINE int last_bit(int level) const { return term_bound_ - (level + 1) * kLevelBits; }

    // All sums but the first may be negative.
    PM_INLINE D offset(int level) const {
      return D{} + power_of_two(last_bit(level) + 52) * (level ? 1.5 : 1);
    }

    D sums_[kLevels][kSums];
    int32_t top_;
    uint32_t below_bottom_;
    uint16_t half_top_ = 0, below_shallow_ = 0;
    int term_bound_;  // as an exponent
  };

  // For each exponent, the sum of its mantissas' powers. A chunk's fit in 63 bits.
  class Bins {
   public:
    __attribute__((noinline)) void add(const char* data) {
      if (!is_used_) memset(sums_, 0, sizeof(sums_)), is_used_ = true;
      const auto parts = FloatParts<U>::of(U(magnitudes(data)));
      uint32_t fields[kWidth], mantissas[kWidth];
      store_raw(fields, parts.field), store_raw(mantissas, parts.mantissa);
      asm("" : "+m"(fields), "+m"(mantissas));  // loads are cheaper than taking lanes apart
#pragma GCC unroll 16
      for (int lane = 0; lane < kWidth; ++lane) {
        const int64_t mantissa = mantissas[lane];
        sums_[fields[lane]] += kPower == 2 ? mantissa * mantissa : mantissa;
      }
    }

    // False if a value was not finite.
    bool empty_into(ExactSum& sum) const {
      for (int field = 1; is_used_ && field < kNonFiniteField; ++field) {
        if (sums_[field]) sum.add(sums_[field], kPower * (field - kFieldBias));
      }
      return !is_used_ || sums_[kNonFiniteField] == 0;
    }

   private:
    int64_t sums_[kNonFiniteField + 1];
    bool is_used_ = false;
  };

  struct Block {
    const char* data;
    int stride;

    PM_INLINE const char* vector(int index) const {
      constexpr int kInPiece = kPiece / kWidth;
      return data + index / kInPiece * stride + index % kInPiece * kWidth * sizeof(T);
    }

    PM_INLINE void find_range(I& largest, U& smallest_less_1) const {
      largest = magnitudes(data), smallest_less_1 = U(largest) - 1u;
#pragma GCC unroll 16
      for (int index = 1; index < kVectors; ++index) {
        const I bits = magnitudes(vector(index));
        const U less_1 = U(bits) - 1u;
        largest = bits > largest ? bits : largest;
        smallest_less_1 = less_1 < smallest_less_1 ? less_1 : smallest_less_1;
      }
    }
  };

  static PM_INLINE I magnitudes(const char* data) {
    return bit_cast<I>(load<Isa, T>(data)) & INT32_MAX;
  }

  template <bool kIsShallow = false, class AnyWindow>
  static PM_INLINE void add_vector(AnyWindow& window, int index, const char* data) {
    const int sum = 2 * index;
    if constexpr (std::is_same_v<T, float> && kPower == 2) {
      window.template add<kIsShallow>(sum, Isa::load_widened(data));
      window.template add<kIsShallow>(sum + 1, Isa::load_widened(data + sizeof(F) / 2));
    } else {
      const F value = kPower == 2 ? load<Isa, T>(data) : bit_cast<F>(magnitudes(data));
      window.template add<kIsShallow>(sum, Isa::low(value));
      window.template add<kIsShallow>(sum + 1, Isa::high(value));
    }
  }

  template <int kLevels = 2>
  static __attribute__((noinline)) void add_blocks(Block block, int count, ExactSum& sum,
                                                   Bins& bins) {
    I largest;
    U smallest_less_1;
    // A slow block takes about as much longer as the third level makes this many take.
    constexpr int kBlocksPerMiss = 12;
    for (int credit = 3 * kBlocksPerMiss; count > 0;) {
      if (kLevels == 2 && credit < 0) return add_blocks<3>(block, count, sum, bins);
      block.find_range(largest, smallest_less_1);
      int32_t bits = 0;
      for (int lane = 0; lane < kWidth; ++lane) bits = largest[lane] > bits ? largest[lane] : bits;
      Window<kLevels> window(bits);
      for (int done = 0; done < window.kBlocks && count > 0; ++done, --count, ++credit) {
        for (int stream = 0; stream < kStreams; ++stream)
          __builtin_prefetch(block.data + stream * block.stride + kAhead);
        if (kIsHalf && kLevels == 2 && window.is_shallow(block.data, block.stride)) {
#pragma GCC unroll 16
          for (int index = 0; index < kVectors; ++index)
            add_vector<true>(window, index, block.vector(index));
          block.data += kPiece * sizeof(T);
          continue;
        }
        block.find_range(largest, smallest_less_1);
        if (__builtin_expect(window.holds(largest, smallest_less_1), 1)) {
#pragma GCC unroll 16
          for (int index = 0; index < kVectors; ++index)
            add_vector(window, index, block.vector(index));
        } else if (done > 0 && window.is_passed_by(largest)) {
          break;
        } else if (kLevels == 2 && (credit -= kBlocksPerMiss) < 0) {
          break;
        } else {
#pragma GCC unroll 16
          for (int index = 0; index < kVectors; ++index) {
            const I own = magnitudes(block.vector(index));
            window.holds(own, U(own) - 1u) ? add_vector(window, index, block.vector(index))
                                           : bins.add(block.vector(index));
          }
        }
        block.data += kPiece * sizeof(T);
      }
      window.empty_into(sum);
    }
  }

 public:
  // Adds to `sum` without carrying. False if a value is not finite.
  static bool add(Run run, ExactSum& sum) {
    constexpr int kPieceBytes = kPiece * sizeof(T);
    Bins bins;
    const int blocks = run.count / kBlock, rest = run.count % kBlock;
    add_blocks({run.data, blocks * kPieceBytes}, blocks, sum, bins);
    if (rest > 0) {
      char padded[kBlock * sizeof(T)] = {};
      memcpy(padded, run.data + (run.count - rest) * sizeof(T), rest * sizeof(T));
      add_blocks({padded, kPieceBytes}, 1, sum, bins);
    }
    return bins.empty_into(sum);
  }
};

template <class Isa>
bool add_exactly(Run run, DType dtype, Order order, ExactSum& sum) {
  return with_type(dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, double>) {
      return false;  // callers throw on it
    } else {
      return order == Order::kL2 ? ExactLoop<Isa, T, 2>::add(run, sum)
                                 : ExactLoop<Isa, T, 1>::add(run, sum);
    }
  });
}

}  // namespace paddle_moe::cpu
