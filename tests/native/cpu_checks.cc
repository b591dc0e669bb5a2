// What only the CPU has: the experts' kernels and the thread pool.
#include <thread>

#include "checks.h"
#include "cpu/threads.h"
#include "cpu/variants.h"

namespace paddle_moe {
namespace {

void check_swiglu() {
  for (const int width : {1, 3, 16, 37}) {
    Array wide(DType::kFloat32, 2 * width, 1, 1, 30), of_wide(DType::kFloat32, 2 * width, 1);
    Array result(DType::kFloat32, width, 1), gradient(DType::kFloat32, width, 1);
    const auto floats = [](const Array& array) { return reinterpret_cast<float*>(array.data); };
    const cpu::SwigluRow row{floats(wide), width, 0.5f};
    cpu::active_variant().swiglu(row, floats(result));
    cpu::active_variant().swiglu_backward(row, floats(gradient), floats(of_wide));
    for (int at = 0; at < width; ++at) {
      const long double half = wide.at(at) / (1 + expl(-wide.at(at))) / 2;
      const auto is_near = [](long double got, long double want) {
        return fabsl(got - want) <= 1e-6 * fabsl(want) + 1e-30;
      };
      CHECK(is_near(result.at(at), half * wide.at(width + at)));
      CHECK(is_near(of_wide.at(width + at), half * gradient.at(at)));
    }
    cpu::active_variant().add_row(floats(wide), floats(gradient), width);
    for (int at = 0; at < width; ++at)
      CHECK(gradient.at(at) == float(gradient.start[at]) + float(wide.at(at)));
  }
}

void check_concurrent_callers() {
  const auto count_up = [] {
    for (int round = 0; round < 300; ++round) {
      std::vector<int> runs(17);
      cpu::parallel_for(runs.size(), [&](int64_t index) { ++runs[index]; });
      CHECK(runs == std::vector<int>(17, 1));
    }
  };
  std::thread other(count_up);
  count_up();
  other.join();
}

}  // namespace

void check_cpu() {
  check_backend(*cpu::make_backend());
  check_swiglu();
  check_concurrent_callers();
}

}  // namespace paddle_moe
