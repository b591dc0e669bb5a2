// The passes over a table. The CPU and CUDA each implement them.
#pragma once

#include "core/norm.h"
#include "core/table.h"
#include "core/update_table.h"

namespace paddle_moe {

// Pointers are to the backend's memory. A backend may only queue the work, and keeps what it has
// derived from a table, so it must always be given the same one.
class Backend {
 public:
  virtual ~Backend() = default;

  // Writes one total for each bucket.
  virtual void measure(const Table& table, Order order, bool all_reduce_follows,
                       double* totals) = 0;

  // After `measure`: writes the verdict, tallies a skipped step, and with `scale` clips the rows.
  virtual void clip(const Table& table, const double* totals, Limit limit, bool scale,
                    Verdict* verdict) = 0;

  virtual void scale(const Table& table, Scalar factor) = 0;

  // Steps every row, or none if `inputs` say to skip.
  virtual void update(const UpdateTable& table, Rule rule, StepInputs inputs) = 0;

  // As of the work that has finished.
  virtual Tally tally() const = 0;

  // Waits for the queued work.
  virtual void read(const double* source, int count, double* destination) = 0;
};

}  // namespace paddle_moe
