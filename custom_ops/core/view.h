// Tensors whose elements do not lie side by side.
#pragma once

#include "core/dtype.h"

namespace paddle_moe {

// Axes in order of rising stride. Strides are positive and in bytes.
struct View {
  static constexpr int kMaxRank = 9;

  int64_t rank;
  int64_t repeats;  // how often a broadcast shows each element
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];

  PM_INLINE int64_t offset_of(int64_t index) const {
    int64_t offset = 0;
    for (int axis = 0; axis < rank; ++axis) {
      offset += index % sizes[axis] * strides[axis];
      index /= sizes[axis];
    }
    return offset;
  }
};

// A set of elements in memory. Norms and scaling do not depend on the order of elements, so a
// transposed or reversed tensor is the same region as the plain one.
struct Region {
  char* data;  // the lowest address
  int width;   // bytes an element
  View view;

  // `strides` are in elements and may be zero or negative. No size may be zero.
  static Region of(char* data, int width, int rank, const int64_t* sizes, const int64_t* strides);

  int64_t size() const;
  int64_t extent() const;  // bytes from the lowest address to past the highest
  bool is_contiguous() const;
  bool operator==(const Region& other) const;

  // Both err on the side of yes, for layouts that slicing cannot produce.
  bool may_overlap_itself() const;
  bool may_overlap(const Region& other) const;
};

}  // namespace paddle_moe
