// How the CUDA backend uses its stream, on the fake CUDA runtime.
#include <stdexcept>

#include "checks.h"
#include "cuda/backend.h"
#include "cuda_runtime.h"

namespace paddle_moe {
namespace {

simulation::Stream stream, other_devices_stream;

std::unique_ptr<Backend> simulated_gpu() {
  const auto current_stream = []() -> void* {
    return simulation::current_device == 0 ? &stream : &other_devices_stream;
  };
  return cuda::make_backend(
      {0, current_stream, [](size_t bytes) { return simulation::allocate(stream, bytes); }});
}

// One clip of one array.
struct SmallClip {
  std::unique_ptr<Backend> backend = simulated_gpu();
  Table table;
  double total;
  ClipResult clip_result;

  std::unique_ptr<Download> operator()(const Array& array) {
    table.begin();
    array.add_to(table, {0, 0, true});
    table.finish(1, true);
    backend->measure(table, {Order::kMax, false}, &total);
    backend->decide(table, {&total, 1, false}, ClipRule{0.25, Order::kMax, true}, true,
                    &clip_result);
    return backend->download(&clip_result.norm, 1);
  }
};

// Many steps on different tensors are queued before the first runs.
void check_queueing() {
  SmallClip clip;
  std::vector<Array> arrays;
  std::vector<std::unique_ptr<Download>> norms;
  for (int step = 0; step < 20; ++step) arrays.emplace_back(DType::kFloat32, 1).set(0, step + 1);
  simulation::launches = simulation::waits = simulation::uploads = 0;
  for (const Array& array : arrays) norms.push_back(clip(array));
  clip(arrays.back());  // whose download nobody reads
  CHECK(simulation::launches == 3 * 21 && simulation::uploads == 20 && simulation::waits == 0);
  CHECK(norms[4]->values()[0] == 5 && arrays[5].at(0) == 6);  // it waits for no later step
  for (int step = 0; step < 20; ++step) {
    CHECK(norms[step]->values()[0] == step + 1 && arrays[step].is_near(0, 0.25));
  }
  cudaStreamSynchronize(&stream);
}

// A registered op makes a backend for each call.
void check_pinned_memory_is_reused() {
  const Array array(DType::kFloat32, 1);
  const size_t before = simulation::pinned.size();
  for (int call = 0; call < 40; ++call) SmallClip()(array)->values();
  CHECK(simulation::pinned.size() == before);
}

void check_tensors_on_another_device_than_the_current() {
  SmallClip clip;
  Array array(DType::kFloat32, 1);
  array.set(0, 2);
  cudaSetDevice(1);
  const auto norm = clip(array);
  CHECK(other_devices_stream.work.empty() && simulation::current_device == 1);
  CHECK(norm->values()[0] == 2);
  cudaSetDevice(0);
  cudaStreamSynchronize(&stream);
}

void check_capture_throws() {
  SmallClip clip;
  const Array array(DType::kFloat32, 1);
  clip(array)->values();
  cudaStreamSynchronize(&stream);
  UpdateTable updates;
  stream.capturing = true;
  const std::function<void()> calls[] = {
      [&] { clip(array); }, [&] { clip.backend->scale(clip.table, {2}); },
      [&] { clip.backend->update(updates, UpdateRule::kSgd, {}); }};
  for (const auto& call : calls) {
    std::string error;
    try {
      call();
    } catch (const std::runtime_error& failure) {
      error = failure.what();
    }
    CHECK(error.find("CUDA graph") != std::string::npos && stream.work.empty());
  }
  stream.capturing = false;
}

}  // namespace

void check_cuda() {
  check_backend(*simulated_gpu());
  check_queueing();
  check_pinned_memory_is_reused();
  check_tensors_on_another_device_than_the_current();
  check_capture_throws();
  cudaStreamSynchronize(&stream);
}

}  // namespace paddle_moe
