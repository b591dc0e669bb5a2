// Runs the backends against long double, on exactly sized heap arrays, for the sanitizers to watch.
#include <cstdio>
#include <random>
#include <thread>
#include <utility>

#include "cpu/backend.h"
#include "cpu/threads.h"
#include "cpu/variants.h"
#include "cuda/backend.h"
#include "cuda_runtime.h"

#define CHECK(condition) \
  ((condition) ? void() : (printf("%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

namespace paddle_moe {
namespace {

constexpr DType kTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
std::mt19937 random_bits(0);
simulation::Stream stream;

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

std::vector<Array> awkward_arrays(double scale) {
  std::vector<Array> arrays;
  for (const DType dtype : kTypes) {
    const double fitting = dtype == DType::kFloat16 ? 1 : scale;
    for (const int64_t size : {1, 7, 257, 4099})
      arrays.emplace_back(dtype, size, size % 3 == 1, 1, fitting);
    arrays.emplace_back(dtype, kChunkSize + 8193, 0, 1, fitting);
    arrays.emplace_back(dtype, 1500, 1, 3, fitting);
  }
  return arrays;
}

void check_clip(Backend& backend, Table& table, Order order, double scale) {
  std::vector<Array> arrays = awkward_arrays(scale);
  long double expected[2] = {};
  table.begin();
  for (int32_t index = 0; index < static_cast<int32_t>(arrays.size()); ++index) {
    arrays[index].add_to(table, {index % 2, index, index % 5 != 0});
    for (const long double value : arrays[index].start) {
      long double& total = expected[index % 2];
      total = order == Order::kMax ? fmaxl(total, fabsl(value))
                                   : total + powl(fabsl(value), static_cast<int>(order));
    }
  }
  table.finish(2 + kExtraTotals, true);
  double totals[2 + kExtraTotals], norm;
  Verdict verdict;
  const auto clip = [&](double limit) {
    backend.measure(table, order, false, totals);
    backend.clip(table, totals, {limit, order, true}, true, &verdict);
    backend.read(&verdict.norm, 1, &norm);
  };
  const long double all =
      order == Order::kMax ? fmaxl(expected[0], expected[1]) : expected[0] + expected[1];
  clip(0.3 * (order == Order::kL2 ? sqrtl(all) : all));
  for (int bucket = 0; bucket < 2; ++bucket)
    CHECK(fabsl(totals[bucket] / expected[bucket] - 1) < 1e-6);
  for (size_t which = 0; which < arrays.size(); ++which) {
    const Array& array = arrays[which];
    for (int64_t index = 0; index < array.size; ++index) {
      CHECK(array.is_near(index, array.start[index] * (which % 5 ? 0.3 : 1)));
    }
  }
  if (order == Order::kL1) return;

  const int64_t skipped = backend.tally().skipped;
  const long double before = arrays[1].at(0);
  arrays[16].set(kChunkSize + 5, NAN);
  arrays[21].set(0, INFINITY);
  clip(0);
  CHECK(norm != norm && verdict.skip && arrays[1].at(0) == before);
  CHECK(backend.tally().skipped == skipped + 1 && backend.tally().culprit == 16);
}

void check_update(Backend& backend, UpdateTable& table, Rule rule, bool skip) {
  const int states = rule == Rule::kSgd ? 0 : rule == Rule::kAdam ? 2 : 3;
  std::vector<std::vector<Array>> all;  // weight, gradient, master, powers, states
  table.begin();
  for (const DType dtype : kTypes) {
    for (const int64_t size : {int64_t{1}, int64_t{1029}, kChunkSize + 21}) {
      const DType wide = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
      std::vector<Array>& own = all.emplace_back();
      own.emplace_back(dtype, size, size == 1029);
      own.emplace_back(size == 1029 ? wide : dtype, size);
      own.emplace_back(wide, size);
      own.emplace_back(wide, 2);
      own[3].set(0, 0.5), own[3].set(1, 0.75);
      UpdateRow row{own[0].data, dtype != wide && size > 1 ? own[2].data : nullptr, own[1].data};
      for (int state = 0; state < states; ++state)
        row.states[state] = own.emplace_back(wide, size, 0, 1, 0).data;
      if (states) row.powers[0] = own[3].data, row.powers[1] = own[3].data + size_of(wide);
      row.size = size;
      row.settings = {size == 1029 ? 0.25 : 0.5, states ? 0.25 : 0, 0, 0, 0.5, 0.75, 0.125};
      row.weight_type = dtype, row.gradient_type = own[1].dtype, row.state_type = wide;
      row.clipped = true;
      table.add(row);
    }
  }
  table.finish();
  const Verdict verdict{10, 0.5, static_cast<double>(skip)};
  double unused;
  backend.update(table, rule, {{0.2}, &verdict, nullptr});
  backend.read(&verdict.norm, 1, &unused);
  for (size_t which = 0; which < all.size(); ++which) {
    const std::vector<Array>& own = all[which];
    const Array& source = table.plan().rows[which].master ? own[2] : own[0];
    const long double rate = source.size == 1029 ? 0.05 : 0.1;
    CHECK(own[3].at(0) == (states && !skip ? 0.25 : 0.5));
    for (int64_t index = 0; index < source.size; ++index) {
      const long double weight = source.start[index], gradient = own[1].start[index] * 0.5;
      const long double expected =
          states ? weight * (1 - rate / 4) - rate * gradient / (fabsl(gradient) + 0.125)
                 : weight - rate * gradient;
      CHECK(skip ? source.at(index) == weight : source.is_near(index, expected, 1e-6));
      CHECK(skip || own[0].is_near(index, expected, 1e-6));
      CHECK(!states || own[4].is_near(index, skip ? 0 : gradient * 0.5));
    }
  }
}

void check_backend(Backend& backend) {
  Table table;
  for (const Order order : {Order::kL2, Order::kL1, Order::kMax})
    check_clip(backend, table, order, 1);
  check_clip(backend, table, Order::kL2, 1e30);
  UpdateTable updates;
  for (const Rule rule : {Rule::kSgd, Rule::kAdam, Rule::kAmsGrad})
    check_update(backend, updates, rule, false);
  check_update(backend, updates, Rule::kAdam, true);
}

std::vector<std::shared_ptr<void>> graph_memory;

std::unique_ptr<Backend> simulated_gpu() {
  const auto allocate = [](size_t bytes) {
    // As in Paddle: freed memory stays good for the work that is queued, or for a captured graph.
    const auto release = [](void* memory) {
      if (stream.capturing) return graph_memory.emplace_back(memory, free), void();
      stream.work.push_back([memory] { free(memory); });
    };
    const std::shared_ptr<void> memory(malloc(bytes), release);
    if (stream.capturing) graph_memory.push_back(memory);
    return memory;
  };
  return cuda::make_backend({0, [] { return static_cast<void*>(&stream); }, allocate});
}

// Many steps on different tensors are queued before the first runs, and one is replayed as a graph.
void check_queueing() {
  const std::unique_ptr<Backend> backend = simulated_gpu();
  Table table;
  double totals[1 + kExtraTotals];
  Verdict verdict;
  const auto clip = [&](const Array& array) {
    table.begin();
    array.add_to(table, {0, 0, true});
    table.finish(1 + kExtraTotals, true);
    backend->measure(table, Order::kMax, false, totals);
    backend->clip(table, totals, {0.25, Order::kMax, true}, true, &verdict);
  };
  std::vector<Array> arrays;
  for (int step = 0; step < 20; ++step) arrays.emplace_back(DType::kFloat32, 1).set(0, step + 1);
  simulation::launches = simulation::synchronisations = simulation::uploads = 0;
  for (const Array& array : arrays) clip(array);
  clip(arrays.back());
  CHECK(simulation::launches == 3 * 21 && simulation::uploads == 20 &&
        simulation::synchronisations == 0);
  cudaStreamSynchronize(&stream);
  for (const Array& array : arrays) CHECK(array.is_near(0, 0.25));

  Array& captured = arrays.back();
  stream.capturing = true;
  clip(captured);
  stream.capturing = false;
  const auto graph = std::exchange(stream.work, {});
  for (int replay = 0; replay < 2; ++replay) {
    clip(arrays[replay]);  // which takes the staging buffers and replaces the table
    cudaStreamSynchronize(&stream);
    captured.set(0, 8);
    for (const auto& work : graph) work();
    CHECK(captured.is_near(0, 0.25) && verdict.norm == 8);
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
}  // namespace paddle_moe

int main(int, char** arguments) {
  using namespace paddle_moe;
  cpu::set_num_threads(3);
  if (arguments[1] == std::string("cuda")) {
    check_backend(*simulated_gpu());
    check_queueing();
    graph_memory.clear();
    cudaStreamSynchronize(&stream);
  } else {
    cpu::set_variant(arguments[1]);
    check_backend(*cpu::make_backend());
    check_concurrent_callers();
  }
  puts("all checks passed");
}
