// The copy_scale_add loop over one chunk, for any Isa (see vectors.h).
#pragma once

#include "core/copy_scale_add.h"
#include "cpu/vectors.h"

namespace paddle_moe::cpu {

template <class Isa>
class CopyScaleAddLoops {
  template <class From, class To, bool kAdds>
  static void loop(const char* source, char* target, int count, WiderOf<From, To> factor) {
    int index = 0;
    if constexpr (std::is_same_v<Wide<From>, Wide<To>>) {
      for (; index + kLanes<Isa, To> <= count; index += kLanes<Isa, To>) {
        auto value = load<Isa, From>(source + index * sizeof(From)) * factor;
        if constexpr (kAdds) value += load<Isa, To>(target + index * sizeof(To));
        store<Isa, To>(target + index * sizeof(To), value);
      }
    }
    for (; index < count; ++index) {
      char* at = target + index * sizeof(To);
      const From value = load_raw<From>(source + index * sizeof(From));
      store_raw(at, copy_scale_add_element(value, load_raw<To>(at), factor, kAdds));
    }
  }

 public:
  static void copy_scale_add(const CopyScaleAddRow& row, const Chunk& chunk) {
    const int width = size_of(row.target_type);
    char* target = row.target + chunk.begin * width;
    if (!row.source) return row.adds ? void() : void(memset(target, 0, chunk.count * width));
    if (row.does_nothing()) return;
    const char* source = row.source + chunk.begin * size_of(row.source_type);
    const double factor = row.whole_factor();
    if (factor == 1 && !row.adds && row.source_type == row.target_type) {
      return void(memcpy(target, source, chunk.count * width));
    }
    with_type(row.source_type, [&](auto from) {
      with_type(row.target_type, [&](auto to) {
        using From = decltype(from);
        using To = decltype(to);
        (row.adds ? loop<From, To, true> : loop<From, To, false>)(source, target, chunk.count,
                                                                  factor);
      });
    });
  }
};

}  // namespace paddle_moe::cpu
