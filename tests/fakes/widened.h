// A half-type kernel that widens its inputs, calls a float32 kernel and rounds the results.
#pragma once

#include <deque>
#include <stdexcept>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/kernel_factory.h"

using namespace phi;
using DT = DataType;

namespace fakes {

inline bool is_half(const DenseTensor& t) {
  return t.dtype() == DT::BFLOAT16 || t.dtype() == DT::FLOAT16;
}

inline const Kernel& stock(const std::string& name, DT dtype) {
  return KernelFactory::Instance().SelectKernel(name,
                                                {Backend::CPU, DataLayout::ALL_LAYOUT, dtype});
}

inline void describe(DenseTensor* t, DT dtype, const DDim& dims) {
  const DenseTensorMeta meta(dtype, dims);
  t->set_meta(meta);
}

inline void cast(const DeviceContext& context, const DenseTensor& from, DT to, DenseTensor* out) {
  using Cast = void (*)(const DeviceContext&, const DenseTensor&, DT, DenseTensor*);
  describe(out, to, from.dims());
  stock("cast", from.dtype()).GetVariadicKernelFn<Cast>()(context, from, to, out);
}

// Holds the float32 copies of one call's arguments.
struct Widening {
  const DeviceContext& context;
  std::deque<DenseTensor> tensors;
  std::deque<paddle::optional<DenseTensor>> optionals;
  std::deque<std::vector<const DenseTensor*>> lists;
  std::vector<std::pair<DenseTensor*, DenseTensor*>> results;

  template <class T>
  const T& operator()(const T& attribute) {
    return attribute;
  }

  const DenseTensor& operator()(const DenseTensor& input) {
    if (!is_half(input)) return input;
    DenseTensor& wide = tensors.emplace_back();
    if (input.initialized())
      cast(context, input, DT::FLOAT32, &wide);
    else
      describe(&wide, DT::FLOAT32, input.dims());
    if (input.numel() == 0 && input.has_allocation()) context.Alloc(&wide, DT::FLOAT32);
    return wide;
  }
  const paddle::optional<DenseTensor>& operator()(const paddle::optional<DenseTensor>& input) {
    return input ? optionals.emplace_back((*this)(*input)) : input;
  }
  const std::vector<const DenseTensor*>& operator()(const std::vector<const DenseTensor*>& inputs) {
    auto& wide = lists.emplace_back();
    for (auto* each : inputs) wide.push_back(&(*this)(*each));
    return wide;
  }
  DenseTensor* operator()(DenseTensor* output) {
    if (!output || !is_half(*output)) return output;
    DenseTensor& wide = tensors.emplace_back();
    describe(&wide, DT::FLOAT32, output->dims());
    results.push_back({&wide, output});
    return &wide;
  }
  std::vector<DenseTensor*> operator()(const std::vector<DenseTensor*>& outputs) {
    std::vector<DenseTensor*> wide;
    for (auto* each : outputs) wide.push_back((*this)(each));
    return wide;
  }
  void round_results() {
    for (auto [wide, output] : results) {
      if (wide->numel() == 0 && wide->has_allocation()) {  // empty, yet it must have a place
        output->Resize(wide->dims());
        context.Alloc(output, output->dtype());
      }
      if (!wide->initialized()) continue;
      DenseTensor narrow;
      cast(context, *wide, output->dtype(), &narrow);
      output->Resize(narrow.dims());
      const size_t bytes = narrow.numel() * 2;
      memcpy(context.Alloc(output, output->dtype()), narrow.data(), bytes);
    }
  }
};

inline void put(const std::string& name, DT dtype, const KernelArgsDef& definitions, void* call) {
  Kernel made([](KernelContext*) { throw std::logic_error("The fake kernels are eager only."); },
              call);
  KernelArgsDef& own = *made.mutable_args_def() = definitions;
  for (auto* list : {&own.input_defs(), &own.output_defs()}) {
    for (auto& each : *list) {
      if (each.dtype == DT::FLOAT32) each.dtype = dtype;
    }
  }
  const KernelKey key{Backend::CPU, DataLayout::ALL_LAYOUT, dtype};
  KernelFactory::Instance().kernels()[name].emplace(key, made);  // Paddle's own stays, if any
}

template <int Id, class Signature>
struct Widened;

template <int Id, class... Args>
struct Widened<Id, void(const CPUContext&, Args...)> {
  using Function = void (*)(const DeviceContext&, Args...);
  static inline Function wide;
  static inline std::string name;

  enum Kinds { kHalf = 1, kSingle = 2 };
  template <class T>
  static int kind_of(const T&) {
    return 0;
  }
  static int kind_of(const DenseTensor& t) {
    return is_half(t) ? kHalf : t.dtype() == DT::FLOAT32 ? kSingle : 0;
  }

  static void call(const DeviceContext& context, Args... args) {
    // On a GPU, only these take a half type beside float32.
    const bool may_mix = name.find("_norm") != name.npos || name == "add" || name == "add_grad";
    if ((kind_of(args) | ...) == (kHalf | kSingle) && !may_mix) {
      throw std::invalid_argument(name + " was given a half type beside float32.");
    }
    Widening widen{context};
    wide(context, widen(args)...);
    widen.round_results();
  }

  static void add(const char* kernel) {
    const Kernel single = stock(name = kernel, DT::FLOAT32);
    if (!single.IsValid()) throw std::logic_error("Paddle has no float32 kernel " + name);
    wide = single.GetVariadicKernelFn<Function>();
    for (DT half : {DT::BFLOAT16, DT::FLOAT16}) put(name, half, single.args_def(), (void*)&call);
  }
};

}  // namespace fakes
