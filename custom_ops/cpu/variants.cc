#include "cpu/variants.h"

#include <atomic>
#include <stdexcept>

namespace paddle_moe::cpu {

std::vector<const Variant*> supported_variants() {
  std::vector<const Variant*> variants;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) variants.push_back(&kAvx512);
  // Every processor with AVX2 has F16C, which older compilers cannot ask for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) variants.push_back(&kAvx2);
#endif
  variants.push_back(&kPortable);
  return variants;
}

static std::atomic<const Variant*> active{supported_variants().front()};

const Variant& active_variant() { return *active; }

void set_variant(const std::string& name) {
  std::string names;
  for (const Variant* variant : supported_variants()) {
    if (name == variant->name) {
      active = variant;
      return;
    }
    names += (names.empty() ? "" : ", ") + std::string(variant->name);
  }
  throw std::invalid_argument("This processor has no vector path '" + name + "'. Use " + names +
                              ".");
}

}  // namespace paddle_moe::cpu
