// Lets Paddle's own auto_cast act on CPU tensors. Its GetAmpDestDtype sends whatever is not on an
// accelerator to float32, so to that one caller every place is a custom device's.
#include <dlfcn.h>

#include <cstring>
#include <unordered_map>

namespace phi {

struct Place;

bool is_custom_place(const Place&) {
  thread_local std::unordered_map<void*, bool> is_amp;
  void* caller = __builtin_return_address(0);
  const auto [at, is_new] = is_amp.try_emplace(caller, false);
  if (Dl_info info; is_new && dladdr(caller, &info) && info.dli_sname) {
    at->second = strstr(info.dli_sname, "GetAmpDestDtype");
  }
  return at->second;  // a CPU build has no custom place otherwise
}

}  // namespace phi
