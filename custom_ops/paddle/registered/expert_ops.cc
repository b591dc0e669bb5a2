// SwiGLU experts in float32 on the CPU, from the gather of their rows to the weighted sum.
//
// An expert's block stays in the cache throughout, and only its `[gate | up]` is kept for backward.
// It is a registered op because a PyLayer crashes under retain_graph, and fails under paddle.grad.
#include <sys/mman.h>

#include "cpu/variants.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor_utils.h"
#include "paddle/registered/common.h"
#include "paddle/tensors.h"

namespace paddle_moe {
namespace {

using paddle::Tensor;
using paddle::experimental::matmul;

float* floats_of(const Tensor& tensor) {
  // Paddle's dispatcher has copied any strided input.
  if (!plain_elements_of(*as_dense(tensor)))
    throw std::invalid_argument("The experts' tensors must be contiguous.");
  return const_cast<float*>(tensor.data<float>());
}

Tensor new_floats(const Shape& shape) {
  const Tensor tensor =
      paddle::experimental::empty(shape, paddle::DataType::FLOAT32, paddle::CPUPlace());
#ifdef MADV_HUGEPAGE
  // Faulting in small pages would take three times as long as filling them.
  constexpr uintptr_t kHuge = 1 << 21;
  const auto start = reinterpret_cast<uintptr_t>(floats_of(tensor));
  const uintptr_t first = (start + kHuge - 1) & -kHuge;
  const uintptr_t end = (start + tensor.numel() * sizeof(float)) & -kHuge;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
  return tensor;
}

Tensor new_zeros(const Shape& shape) {
  const Tensor tensor = new_floats(shape);
  std::fill_n(floats_of(tensor), tensor.numel(), 0.f);
  return tensor;
}

Tensor matrix_at(float* data, const Shape& shape) {
  return paddle::from_blob(data, shape, paddle::DataType::FLOAT32, phi::DataLayout::NCHW,
                           paddle::CPUPlace());
}

Tensor matrix_of(const Tensor& stack, int64_t expert) {
  const Shape shape{stack.dims()[1], stack.dims()[2]};
  return matrix_at(floats_of(stack) + expert * shape[0] * shape[1], shape);
}

// Paddle 3.3 can be given the result's memory. With older ones, the second overload is chosen.
template <class T>
auto product(const T& x, const T& y, bool turns_x, T* result)
    -> decltype(matmul(x, y, turns_x, false, result)) {
  return matmul(x, y, turns_x, false, result);
}
[[maybe_unused]] Tensor product(const Tensor& x, const Tensor& y, bool turns_x, const void*) {
  return matmul(x, y, turns_x);
}

void multiply_into(float* target, const Tensor& x, const Tensor& y, bool turns_x = false) {
  Tensor wanted = matrix_at(target, {x.dims()[turns_x ? 1 : 0], y.dims()[1]});
  const Tensor result = product(x, y, turns_x, &wanted);
  if (floats_of(result) != target) std::copy_n(floats_of(result), result.numel(), target);
}

// The copies of rows that go to one expert. Copy c is of row c / top_k.
struct Block {
  int64_t top_k;
  std::vector<int64_t> copies;

  int64_t size() const { return copies.size(); }

  Tensor gather(const Tensor& rows) const {
    const int64_t width = rows.dims()[1];
    const Tensor own = new_floats({size(), width});
    const float* source = floats_of(rows);
    float* target = floats_of(own);
    for (const int64_t copy : copies)
      target = std::copy_n(source + copy / top_k * width, width, target);
    return own;
  }

  void add_to(const Tensor& rows, const Tensor& own) const {
    const int64_t width = rows.dims()[1];
    const float* source = floats_of(own);
    float* all = floats_of(rows);
    for (const int64_t copy : copies) {
      cpu::active_variant().add_row(source, all + copy / top_k * width, width);
      source += width;
    }
  }

  Tensor activate(const float* wide, const float* weights, int64_t width) const {
    const Tensor inner = new_floats({size(), width});
    float* result = floats_of(inner);
    for (int64_t at = 0; at < size(); ++at)
      cpu::active_variant().swiglu({wide + 2 * at * width, width, weights[copies[at]]},
                                   result + at * width);
    return inner;
  }
};

std::vector<Block> blocks_of(const Tensor& rows, const Tensor& weights, const Tensor& chosen,
                             const Tensor& w1, const Tensor& w2) {
  const Shape x = rows.shape(), picks = chosen.shape(), down = w2.shape();
  bool fits = x.size() == 2 && picks.size() == 2 && down.size() == 3 && picks[0] == x[0] &&
              weights.shape() == picks && down[2] == x[1] &&
              w1.shape() == Shape{down[0], x[1], 2 * down[1]};
  for (const Tensor* each : {&rows, &weights, &chosen, &w1, &w2})
    fits &= each->is_cpu() && each->numel() > 0;
  if (!fits)
    throw std::invalid_argument("The experts' tensors must be on the CPU, and fit together.");
  std::vector<Block> blocks(down[0], Block{picks[1], {}});
  const int64_t* experts = chosen.data<int64_t>();
  for (int64_t copy = 0; copy < picks[0] * picks[1]; ++copy)
    blocks.at(experts[copy]).copies.push_back(copy);
  return blocks;
}

std::vector<Tensor> forward(const Tensor& rows, const Tensor& weights, const Tensor& chosen,
                            const Tensor& w1, const Tensor& w2, bool /* trains_experts */) {
  const std::vector<Block> blocks = blocks_of(rows, weights, chosen, w1, w2);
  const int64_t width = w2.dims()[1];
  const Tensor mixed = new_zeros(rows.shape()), kept = new_floats({chosen.numel(), 2 * width});
  float* wide = floats_of(kept);
  for (size_t expert = 0; expert < blocks.size(); ++expert) {
    const Block& block = blocks[expert];
    if (block.size() == 0) continue;
    multiply_into(wide, block.gather(rows), matrix_of(w1, expert));
    block.add_to(mixed,
                 matmul(block.activate(wide, floats_of(weights), width), matrix_of(w2, expert)));
    wide += block.size() * 2 * width;
  }
  return {mixed, kept};
}

std::vector<Tensor> backward(const Tensor& rows, const Tensor& weights, const Tensor& chosen,
                             const Tensor& w1, const Tensor& w2, const Tensor& kept,
                             const Tensor& of_mixed, bool trains_experts) {
  const std::vector<Block> blocks = blocks_of(rows, weights, chosen, w1, w2);
  const int64_t width = w2.dims()[1], up_size = 2 * width * rows.dims()[1];
  const Tensor of_rows = new_zeros(rows.shape()), of_weights = new_floats(weights.shape());
  const Tensor of_w1 = new_floats(w1.shape()), of_w2 = new_floats(w2.shape());
  const float *wide = floats_of(kept), *shares = floats_of(weights);
  float* of_shares = floats_of(of_weights);
  for (size_t expert = 0; expert < blocks.size(); ++expert) {
    const Block& block = blocks[expert];
    float *of_up = floats_of(of_w1) + expert * up_size,
          *of_down = floats_of(of_w2) + expert * up_size / 2;
    if (block.size() == 0) {
      if (trains_experts) std::fill_n(of_up, up_size, 0.f), std::fill_n(of_down, up_size / 2, 0.f);
      continue;
    }
    const Tensor of_result = block.gather(of_mixed);
    if (trains_experts)
      multiply_into(of_down, block.activate(wide, shares, width), of_result, true);
    const Tensor of_inner = matmul(of_result, matrix_of(w2, expert), false, true);
    const Tensor of_wide = new_floats({block.size(), 2 * width});
    const float* incoming = floats_of(of_inner);
    float* outgoing = floats_of(of_wide);
    for (const int64_t copy : block.copies) {
      of_shares[copy] =
          cpu::active_variant().swiglu_backward({wide, width, shares[copy]}, incoming, outgoing);
      wide += 2 * width, incoming += width, outgoing += 2 * width;
    }
    if (trains_experts) multiply_into(of_up, block.gather(rows), of_wide, true);
    block.add_to(of_rows, matmul(of_wide, matrix_of(w1, expert), false, true));
  }
  return {of_rows, of_weights, of_w1, of_w2};
}

std::vector<Shape> shapes(const Shape& rows, const Shape&, const Shape& chosen, const Shape& w1,
                          const Shape&) {
  return {rows, {chosen[0] < 0 ? -1 : chosen[0] * chosen[1], w1[2]}};
}

std::vector<paddle::DataType> types(paddle::DataType rows, paddle::DataType, paddle::DataType,
                                    paddle::DataType, paddle::DataType) {
  return {rows, rows};
}

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_swiglu_experts)
    .Inputs({"Rows", "Weights", "Chosen", "W1", "W2"})
    .Outputs({"Mixed", "Kept"})
    .Attrs({"trains_experts: bool"})
    .SetKernelFn(PD_KERNEL(paddle_moe::forward))
    .SetInferShapeFn(PD_INFER_SHAPE(paddle_moe::shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(paddle_moe::types));

PD_BUILD_GRAD_OP(paddle_moe_swiglu_experts)
    .Inputs({"Rows", "Weights", "Chosen", "W1", "W2", "Kept", paddle::Grad("Mixed")})
    .Outputs({paddle::Grad("Rows"), paddle::Grad("Weights"), paddle::Grad("W1"),
              paddle::Grad("W2")})
    .Attrs({"trains_experts: bool"})
    .SetKernelFn(PD_KERNEL(paddle_moe::backward));
