// Packing, unpacking, scaling and accumulating are one operation: target (+)= factor * source.
#pragma once

#include <utility>

#include "core/plan.h"

namespace paddle_moe {

// Both arrays are contiguous, and either the same or apart.
struct CopyScaleAddRow {
  const char* source;  // null stands for zeros
  char* target;
  int64_t size;
  double factor;
  const double* second_factor;  // in the backend's memory, or null
  DType source_type, target_type;
  bool adds;
  uint8_t padding[5];  // spelled out, so that rows can be compared as bytes

  PM_INLINE double whole_factor() const { return second_factor ? factor * *second_factor : factor; }
  PM_INLINE bool does_nothing() const { return source == target && !adds && whole_factor() == 1; }
};

// The type that the arithmetic between two element types is done in.
template <class From, class To>
using WiderOf = decltype(Wide<From>{} + Wide<To>{});

template <class From, class To>
PM_INLINE To copy_scale_add_element(From source, To old, WiderOf<From, To> factor, bool adds) {
  const WiderOf<From, To> value = widen(source) * factor;
  return narrow<To>(static_cast<Wide<To>>(adds ? value + widen(old) : value));
}

// Like Table: filled anew for every call, and planned anew only if a row has changed.
class CopyScaleAddTable {
 public:
  void begin() { count_ = 0; }

  // `row` must not be empty.
  void add(const CopyScaleAddRow& row) {
    if (count_ == plan_.rows.size()) plan_.rows.emplace_back();
    CopyScaleAddRow& old = plan_.rows[count_++];
    changed_ |= memcmp(&old, &row, sizeof(row)) != 0;
    old = row;
  }

  void finish() {
    changed_ |= count_ != plan_.rows.size();
    plan_.rows.resize(count_);
    if (std::exchange(changed_, false)) plan_.cut();
  }

  const Plan<CopyScaleAddRow>& plan() const { return plan_; }

 private:
  Plan<CopyScaleAddRow> plan_;
  size_t count_ = 0;
  bool changed_ = false;
};

}  // namespace paddle_moe
