// The passes over a table: measure, decide, apply. The CPU and CUDA each implement them.
#pragma once

#include <memory>

#include "core/copy_scale_add.h"
#include "core/decision.h"
#include "core/fingerprint.h"
#include "core/replica_checksum.h"
#include "core/table.h"
#include "core/update_table.h"

namespace paddle_moe {

struct MeasureOptions {
  Order order;
  bool all_reduce_follows;
  Flag overflow{};
  int overflow_subtotal = -1;  // an empty one, whose total is to be that flag

  PM_INLINE double outgoing(int subtotal, double total) const {
    if (subtotal == overflow_subtotal) return overflow.get();
    return all_reduce_follows ? for_all_reduce(order, total) : total;
  }
};

// Where the exact sums of the first subtotals go, as kDigits each. It may take none.
struct DigitsOutput {
  double* digits;
  int subtotals;

  // `total` becomes the rounded sum, unless it is not finite.
  PM_INLINE void write(int subtotal, ExactSum sum, double& total, bool has_rows) const {
    sum.carry();
    if (has_rows && is_finite(total)) total = sum.rounded();
    for (int index = 0; subtotal < subtotals && index < kDigits; ++index)
      digits[subtotal * kDigits + index] = static_cast<double>(sum.digits[index]);
  }
};

// The total of each slot, from the rows in the first `counted` subtotals. No two have the same
// slot.
struct SlotsOutput {
  double* flag_and_totals;
  int64_t slots;
  int counted;
  bool flag;

  PM_INLINE bool takes(const Row& row) const {
    return row.slot != kNoSlot && row.subtotal < counted;
  }
};

// Numbers on their way to the host.
class Download {
 public:
  virtual ~Download() = default;
  // Waits for the work that was queued before the download, and for none after it.
  virtual std::vector<double> values() = 0;
};

// Pointers are to the backend's memory. A backend may only queue the work, and keeps what it has
// derived from a table, so it must always be given the same one.
class Backend {
 public:
  virtual ~Backend() = default;

  // Writes one total for each subtotal.
  virtual void measure(const Table& table, MeasureOptions options, double* totals) = 0;

  // The same with no rounding but the last, for the 1-norm or the 2-norm of types up to float32.
  virtual void measure_exactly(const Table& table, MeasureOptions options, double* totals,
                               DigitsOutput output) = 0;

  // After either, from what it has read.
  virtual void replica_checksum(const Table& table, Order order, ReplicaChecksumOutput output) = 0;
  virtual void total_slots(const Table& table, Order order, SlotsOutput output) = 0;

  // After `measure`, unless the table is empty. With `then_scale`, applies the clip result to the
  // rows.
  virtual void decide(const Table& table, Totals totals, ClipRule rule, bool then_scale,
                      ClipResult* clip_result) = 0;
  virtual void decide(const Table& table, Totals totals, const Decider& decider, bool then_scale,
                      Decision* decision) = 0;

  virtual void scale(const Table& table, Scalar factor) = 0;

  // Steps every row, or none if `inputs` say to skip.
  virtual void update(const UpdateTable& table, UpdateRule rule, StepInputs inputs) = 0;

  virtual void copy_scale_add(const CopyScaleAddTable& table) = 0;

  // Writes kFingerprintParts numbers.
  virtual void fingerprint(FingerprintInput input, double* parts) = 0;

  virtual std::unique_ptr<Download> download(const double* source, int64_t count) = 0;
};

}  // namespace paddle_moe
