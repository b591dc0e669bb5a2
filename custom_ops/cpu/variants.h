// The same loops, built for several instruction sets and chosen at run time.
#pragma once

#include <string>
#include <vector>

#include "core/copy_scale_add.h"
#include "core/exact_sum.h"
#include "core/plan.h"
#include "core/update.h"

namespace paddle_moe::cpu {

constexpr int kCacheLine = 64;

// Contiguous elements, at most one chunk of them.
struct Run {
  char* data;
  int count;
};

struct SwigluRow {
  const float* gate_and_up;  // `width` of each
  int64_t width;
  float share;
};

// Every variant gives the same bits, so ranks on different processors agree.
struct Variant {
  const char* name;
  double (*measure)(Run run, DType dtype, Order order);
  bool (*add_exactly)(Run run, DType dtype, Order order, ExactSum& sum);
  void (*scale)(Run run, DType dtype, double factor);
  void (*update)(UpdateRule rule, const UpdateRow& row, const Chunk& chunk, double rate,
                 double factor);
  void (*copy_scale_add)(const CopyScaleAddRow& row, const Chunk& chunk);
  void (*swiglu)(SwigluRow row, float* result);
  // Returns the gradient of the share.
  float (*swiglu_backward)(SwigluRow row, const float* of_result, float* of_gate_and_up);
  void (*add_row)(const float* source, float* target, int64_t width);
};

extern const Variant kPortable, kAvx2, kAvx512;

// Those that this processor runs, fastest first.
std::vector<const Variant*> supported_variants();
const Variant& active_variant();
void set_variant(const std::string& name);

}  // namespace paddle_moe::cpu
