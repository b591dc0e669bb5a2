#include "core/update_table.h"

#include <algorithm>

namespace paddle_moe {

void UpdateTable::finish() {
  std::vector<UpdateRow>& rows = plan_.rows;
  if (count_ != rows.size()) changed_ = weights_moved_ = true;
  rows.resize(count_);
  if (std::exchange(changed_, false)) plan_.cut();
  if (!std::exchange(weights_moved_, false)) return;

  std::vector<std::pair<uintptr_t, size_t>> by_address;
  for (size_t index = 0; index < rows.size(); ++index) {
    by_address.emplace_back(bit_cast<uintptr_t>(rows[index].weight), index);
  }
  std::sort(by_address.begin(), by_address.end());
  overlap_.reset();
  for (size_t next = 1; next < by_address.size() && !overlap_; ++next) {
    const auto [start, index] = by_address[next - 1];
    if (start + rows[index].size * size_of(rows[index].weight_type) > by_address[next].first) {
      overlap_ = {index, by_address[next].second};
    }
  }
}

}  // namespace paddle_moe
