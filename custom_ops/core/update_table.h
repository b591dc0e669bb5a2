// The parameters of one optimizer step.
#pragma once

#include <optional>
#include <utility>

#include "core/plan.h"
#include "core/update.h"

namespace paddle_moe {

// Like Table: filled anew for every step, and planned anew only if a row has changed.
class UpdateTable {
 public:
  void begin() { count_ = 0; }

  // `row` must not be empty.
  void add(const UpdateRow& row) {
    if (count_ == plan_.rows.size()) plan_.rows.emplace_back();
    UpdateRow& old = plan_.rows[count_++];
    if (memcmp(&old, &row, sizeof(row)) == 0) return;
    weights_moved_ |= old.weight != row.weight || old.size != row.size;
    changed_ = true;
    old = row;
  }

  void finish();

  // One for each row, for a step with AdaGC.
  void set_slots(const std::vector<Slots>& slots) {
    if (slots == slots_) return;
    slots_ = slots;
    ++plan_.revision;
  }
  const std::vector<Slots>& slots() const { return slots_; }

  // One for each row, for a rule that has kTakesPieces.
  void set_pieces(const std::vector<Piece>& pieces) {
    if (pieces == pieces_) return;
    pieces_ = pieces;
    ++plan_.revision;
  }
  const std::vector<Piece>& pieces() const { return pieces_; }

  const Plan<UpdateRow>& plan() const { return plan_; }

  // Two rows whose weights share memory, and which would therefore race.
  const std::optional<std::pair<size_t, size_t>>& overlap() const { return overlap_; }

 private:
  Plan<UpdateRow> plan_;
  std::vector<Slots> slots_;
  std::vector<Piece> pieces_;
  size_t count_ = 0;
  bool changed_ = false, weights_moved_ = false;
  std::optional<std::pair<size_t, size_t>> overlap_;
};

}  // namespace paddle_moe
