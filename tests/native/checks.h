// What the checks share: exactly sized heap arrays, for the sanitizers to watch.
#pragma once

#include <algorithm>
#include <cstdio>
#include <random>

#include "cpu/backend.h"

#define CHECK(condition) \
  ((condition) ? void() : (printf("%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

namespace paddle_moe {

constexpr DType kTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
inline std::mt19937 random_bits(0);

// `size` elements, `step` apart, that start `skew` elements into an allocation and end with it.
struct Array {
  DType dtype;
  int64_t size, step;
  std::unique_ptr<char[]> memory;
  char* data;
  std::vector<long double> start;

  Array(DType dtype, int64_t size, int skew = 0, int64_t step = 1, double scale = 1)
      : dtype(dtype),
        size(size),
        step(step),
        memory(new char[(skew + (size - 1) * step + 1) * size_of(dtype)]) {
    data = memory.get() + skew * size_of(dtype);
    for (int64_t index = 0; index < size; ++index)
      set(index, std::normal_distribution()(random_bits) * scale);
    for (int64_t index = 0; index < size; ++index) start.push_back(at(index));
  }

  long double at(int64_t index) const {
    return Scalar{0, data + index * step * size_of(dtype), dtype}.get();
  }
  void set(int64_t index, double value) {
    with_type(dtype, [&](auto element) {
      using T = decltype(element);
      reinterpret_cast<T*>(data)[index * step] = narrow<T>(static_cast<Wide<T>>(value));
    });
  }
  void add_to(Table& table, ParamClipInfo clip_info) const {
    table.add(Region::of(data, size_of(dtype), 1, &size, &step), dtype, clip_info);
  }
  bool is_near(int64_t index, long double expected, long double slack = 0) const {
    constexpr double kRounding[] = {5e-4, 4e-3, 1e-6, 1e-6};
    return fabsl(at(index) - expected) <= kRounding[static_cast<int>(dtype)] * fabsl(expected) +
                                              slack + (dtype == DType::kFloat16 ? 6e-8 : 0);
  }
};

// Adds one bit at a time, and rounds by looking at them. It shares nothing with ExactSum.
class BitSum {
 public:
  void add(double term) {
    int exponent;
    const auto mantissa = static_cast<uint64_t>(ldexp(frexp(term, &exponent), 53));
    for (int bit = 0; bit < 53; ++bit) {
      if (!(mantissa >> bit & 1)) continue;
      for (int at = kOne + exponent - 53 + bit; !(bits_[at] = !bits_[at]);) ++at;
    }
  }

  bool has_digits(const double* digits) const {
    for (int bit = 0; bit < kDigits * kDigitBits; ++bit) {
      const auto digit = static_cast<uint64_t>(digits[bit / kDigitBits]);
      if ((digit >> bit % kDigitBits & 1) != bits_[kOne + kLowestExponent + bit]) return false;
    }
    return true;
  }

  double rounded() const {
    int top = 2 * kOne - 1;
    while (top > 60 && !bits_[top]) --top;
    double leading = 0;
    for (int at = top; at > top - 53; --at) leading = 2 * leading + bits_[at];
    const bool is_past_half = std::count(bits_, bits_ + top - 53, true) > 0;
    leading += bits_[top - 53] && (is_past_half || bits_[top - 52]);
    return ldexp(leading, top - 52 - kOne);
  }

 private:
  static constexpr int kOne = 400;
  bool bits_[2 * kOne] = {};
};

void check_backend(Backend& backend);
void check_edges(Backend& backend, Table& table, CopyScaleAddTable& copy_table);
void check_compact_state(Backend& backend, UpdateTable& table);
void check_pieces(Backend& backend, UpdateTable& table);
void check_cpu();
void check_cuda();

}  // namespace paddle_moe
