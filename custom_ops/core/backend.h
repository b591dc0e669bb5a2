// The passes over a table: measure, decide, apply. The CPU and CUDA each implement them.
#pragma once

#include <memory>

#include "core/balance.h"
#include "core/clip_rule.h"
#include "core/table.h"
#include "core/transfer.h"
#include "core/update_table.h"

namespace paddle_moe {

struct MeasureOptions {
  Order order;
  bool all_reduce_follows;
  Flag overflow{};
  int overflow_bucket = -1;  // an empty one, whose total is to be that flag

  PM_INLINE double outgoing(int bucket, double total) const {
    if (bucket == overflow_bucket) return overflow.get();
    return all_reduce_follows ? for_all_reduce(order, total) : total;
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

  // Writes one total for each bucket.
  virtual void measure(const Table& table, MeasureOptions options, double* totals) = 0;

  // After `measure`, from what it has read.
  virtual void balance(const Table& table, Order order, BalanceOutput output) = 0;

  // After `measure`, unless the table is empty. With `then_scale`, applies the verdict to the rows.
  virtual void decide(const Table& table, Totals totals, ClipRule rule, bool then_scale,
                      Verdict* verdict) = 0;

  virtual void scale(const Table& table, Scalar factor) = 0;

  // Steps every row, or none if `inputs` say to skip.
  virtual void update(const UpdateTable& table, UpdateRule rule, StepInputs inputs) = 0;

  virtual void transfer(const TransferTable& table) = 0;

  virtual std::unique_ptr<Download> download(const double* source, int64_t count) = 0;
};

}  // namespace paddle_moe
