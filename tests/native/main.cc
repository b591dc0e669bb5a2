// Checks the kernels that the argument names: a vector path, or "cuda".
#include "checks.h"
#include "cpu/threads.h"
#include "cpu/variants.h"

int main(int, char** arguments) {
  using namespace paddle_moe;
  cpu::set_num_threads(3);
  if (arguments[1] == std::string("cuda")) {
    check_cuda();
  } else {
    cpu::set_variant(arguments[1]);
    check_cpu();
  }
  puts("all checks passed");
}
