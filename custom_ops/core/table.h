// The tensors of one call as rows of (pointer, length, type, subtotal).
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "core/plan.h"
#include "core/view.h"

namespace paddle_moe {

constexpr int32_t kNoSlot = -1;

// How gradient clipping treats a tensor. clip/param_info.py has the Python side.
struct ParamClipInfo {
  int32_t subtotal;  // the total that it adds to
  int32_t tag;       // the caller's number for it, given back if it is not finite
  bool scaled;
  float weight = 0;        // in the replica checksum, see replica_checksum.h
  int32_t slot = kNoSlot;  // the number of the whole tensor that it is a part of, for AdaGC
};

constexpr int32_t kContiguous = -1;

struct Row {
  char* data;
  int64_t size;
  int32_t view;  // index into the table's views, or kContiguous
  int32_t subtotal;
  int32_t tag;
  float weight;
  int32_t slot;
  DType dtype;
  bool scaled;

  // `tensor_factors` may be null.
  PM_INLINE double factor(double global, const double* tensor_factors) const {
    return !scaled ? 1 : tensor_factors && slot != kNoSlot ? global * tensor_factors[slot] : global;
  }
};

// Filled anew for every call, so no pointer is ever stale; planned anew only if a row has changed.
class Table {
 public:
  void begin();
  void add(char* data, int64_t size, DType dtype, ParamClipInfo clip_info) {
    put({data, size, kContiguous, clip_info.subtotal, clip_info.tag, clip_info.weight,
         clip_info.slot, dtype, clip_info.scaled});
  }
  void add(const Region& region, DType dtype, ParamClipInfo clip_info);
  // With `merge_repeats`, a tensor listed twice becomes one row, in the lower of its subtotals.
  void finish(int subtotals, bool merge_repeats);

  // Rows are in order of subtotal, and within a subtotal in the order they were added.
  const Plan<Row>& plan() const { return plan_; }
  const std::vector<View>& views() const { return views_; }
  const std::vector<int64_t>& first_chunk_of_subtotal() const { return first_chunk_of_subtotal_; }
  int subtotals() const { return static_cast<int>(first_chunk_of_subtotal_.size()) - 1; }

  // Positions of two tensors that share some of their elements, which makes scaling ill-defined.
  // They are equal for a tensor that overlaps itself. Only looked for with `merge_repeats`.
  const std::optional<std::pair<size_t, size_t>>& overlap() const { return overlap_; }

 private:
  void put(const Row& row) {
    if (count_ == added_.size()) added_.emplace_back(), changed_ = true;
    Row& old = added_[count_++];
    if (old.data == row.data && old.size == row.size && old.view == row.view &&
        old.subtotal == row.subtotal && old.tag == row.tag && old.dtype == row.dtype &&
        old.scaled == row.scaled && old.weight == row.weight && old.slot == row.slot) {
      return;
    }
    old = row;
    changed_ = true;
  }
  Region region_of(const Row& row) const;
  void merge(std::vector<Row>& rows);

  std::vector<Row> added_;
  size_t count_ = 0;
  bool changed_ = true;
  bool merged_ = false;
  std::vector<View> views_;
  Plan<Row> plan_;
  std::vector<int64_t> first_chunk_of_subtotal_{0};
  std::optional<std::pair<size_t, size_t>> overlap_;
};

}  // namespace paddle_moe
