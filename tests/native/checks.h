// What the checks share: exactly sized heap arrays, for the sanitizers to watch.
#pragma once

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
  void add_to(Table& table, Role role) const {
    table.add(Region::of(data, size_of(dtype), 1, &size, &step), dtype, role);
  }
  bool is_near(int64_t index, long double expected, long double slack = 0) const {
    constexpr double kRounding[] = {5e-4, 4e-3, 1e-6, 1e-6};
    return fabsl(at(index) - expected) <= kRounding[static_cast<int>(dtype)] * fabsl(expected) +
                                              slack + (dtype == DType::kFloat16 ? 6e-8 : 0);
  }
};

void check_backend(Backend& backend);
void check_compact_state(Backend& backend, UpdateTable& table);
void check_pieces(Backend& backend, UpdateTable& table);
void check_cpu();
void check_cuda();

}  // namespace paddle_moe
