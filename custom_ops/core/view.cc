#include "core/view.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace paddle_moe {
namespace {

// How many bytes of each `pitch`-byte line the region spans, from its first address on.
int64_t span_within_line(const Region& region, int64_t pitch) {
  int64_t span = region.width;
  for (int axis = 0; axis < region.view.rank; ++axis) {
    span += (region.view.sizes[axis] - 1) * (region.view.strides[axis] % pitch);
  }
  return span;
}

// True for different columns of one matrix, whose extents interleave.
bool apart_within_lines(const Region& a, const Region& b) {
  const auto distance =
      static_cast<int64_t>(bit_cast<uintptr_t>(b.data) - bit_cast<uintptr_t>(a.data));
  for (int axis = 0; axis < a.view.rank; ++axis) {
    const int64_t pitch = a.view.strides[axis];
    const int64_t gap = (distance % pitch + pitch) % pitch;
    if (span_within_line(a, pitch) <= gap && gap + span_within_line(b, pitch) <= pitch) return true;
  }
  return false;
}

}  // namespace

Region Region::of(char* data, int width, int rank, const int64_t* sizes, const int64_t* strides) {
  Region region{data, width, {}};
  View& view = region.view;
  view.repeats = 1;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t stride = strides[axis] * width;
    if (stride < 0) region.data += (sizes[axis] - 1) * stride;
    if (stride == 0) {
      view.repeats *= sizes[axis];
    } else if (sizes[axis] > 1) {
      axes.emplace_back(std::abs(stride), sizes[axis]);
    }
  }
  std::sort(axes.begin(), axes.end());
  for (const auto& [stride, size] : axes) {
    const int64_t last = view.rank - 1;
    if (last >= 0 && stride == view.strides[last] * view.sizes[last]) {
      view.sizes[last] *= size;
    } else {
      view.sizes[view.rank] = size;
      view.strides[view.rank++] = stride;
    }
  }
  return region;
}

int64_t Region::size() const {
  int64_t size = 1;
  for (int axis = 0; axis < view.rank; ++axis) size *= view.sizes[axis];
  return size;
}

int64_t Region::extent() const { return view.offset_of(size() - 1) + width; }

bool Region::is_contiguous() const {
  return view.repeats == 1 && (view.rank == 0 || (view.rank == 1 && view.strides[0] == width));
}

bool Region::operator==(const Region& other) const {
  return data == other.data && width == other.width && !memcmp(&view, &other.view, sizeof(View));
}

bool Region::may_overlap_itself() const {
  int64_t reach = width;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.strides[axis] < reach) return true;
    reach += (view.sizes[axis] - 1) * view.strides[axis];
  }
  return false;
}

bool Region::may_overlap(const Region& other) const {
  if (data + extent() <= other.data || other.data + other.extent() <= data) return false;
  return !apart_within_lines(*this, other) && !apart_within_lines(other, *this);
}

}  // namespace paddle_moe
