#include "core/table.h"

#include <algorithm>
#include <numeric>

namespace paddle_moe {

void Table::begin() {
  count_ = 0;
  views_.clear();
}

void Table::add(const Region& region, DType dtype, ParamClipInfo clip_info) {
  if (region.is_contiguous()) return add(region.data, region.size(), dtype, clip_info);
  const auto view = static_cast<int32_t>(views_.size());
  views_.push_back(region.view);
  changed_ = true;  // too rare to be worth comparing strides
  put({region.data, region.size(), view, clip_info.subtotal, clip_info.tag, clip_info.weight,
       clip_info.slot, dtype, clip_info.scaled});
}

Region Table::region_of(const Row& row) const {
  const int width = size_of(row.dtype);
  if (row.view != kContiguous) return {row.data, width, views_[row.view]};
  return {row.data, width, {1, 1, {row.size}, {width}}};
}

// Sweeps the rows in order of address, comparing each with those whose extent it starts in.
void Table::merge(std::vector<Row>& rows) {
  std::vector<std::pair<uintptr_t, size_t>> by_address;
  by_address.reserve(rows.size());
  for (size_t position = 0; position < rows.size(); ++position) {
    if (rows[position].size)
      by_address.emplace_back(bit_cast<uintptr_t>(rows[position].data), position);
  }
  std::sort(by_address.begin(), by_address.end());

  std::vector<std::pair<uintptr_t, size_t>> open;  // (end, position)
  for (const auto& [start, position] : by_address) {
    Row& row = rows[position];
    const auto closed = [start = start](const auto& extent) { return extent.first <= start; };
    open.erase(std::remove_if(open.begin(), open.end(), closed), open.end());
    for (const auto& [end, earlier_position] : open) {
      Row& earlier = rows[earlier_position];
      if (earlier.dtype == row.dtype && region_of(earlier) == region_of(row)) {
        earlier.subtotal = std::min(earlier.subtotal, row.subtotal);
        earlier.scaled |= row.scaled;
        row.size = 0;
        break;
      }
      if (!overlap_ && region_of(earlier).may_overlap(region_of(row))) {
        overlap_ = std::minmax(earlier_position, position);
      }
    }
    if (row.size == 0) continue;
    int64_t extent = row.size * size_of(row.dtype);
    if (row.view != kContiguous) {
      extent = region_of(row).extent();
      if (region_of(row).may_overlap_itself()) overlap_ = {position, position};
    }
    open.emplace_back(start + extent, position);
  }
}

void Table::finish(int subtotal_count, bool merge_repeats) {
  if (!changed_ && count_ == added_.size() && subtotal_count == subtotals() &&
      merge_repeats == merged_) {
    return;
  }
  added_.resize(count_);
  std::vector<Row> rows = added_;
  overlap_.reset();
  if (merge_repeats) merge(rows);

  std::vector<int64_t> first_row(subtotal_count + 1, 0);
  for (const Row& row : rows) first_row[row.subtotal + 1] += row.size > 0;
  std::partial_sum(first_row.begin(), first_row.end(), first_row.begin());
  plan_.rows.resize(first_row.back());
  std::vector<int64_t> next_row = first_row;
  for (const Row& row : rows) {
    if (row.size > 0) plan_.rows[next_row[row.subtotal]++] = row;
  }
  plan_.cut();

  first_chunk_of_subtotal_.clear();
  for (const int64_t row : first_row) first_chunk_of_subtotal_.push_back(plan_.first_chunk[row]);
  merged_ = merge_repeats;
  changed_ = false;
}

}  // namespace paddle_moe
