#include "cpu/backend.h"

#include <algorithm>

#include "cpu/threads.h"
#include "cpu/variants.h"

namespace paddle_moe::cpu {
namespace {

enum class Direction { kForward, kBackward };

// The hardware cannot guess where the next tensor lies, and a small one is over before it has
// caught on.
constexpr int64_t kRowsAhead = 2;
constexpr int64_t kPrefetchBytes = 1024;

PM_INLINE void prefetch(const void* data, int64_t bytes) {
  for (int64_t offset = 0; offset < std::min(bytes, kPrefetchBytes); offset += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(data) + offset);
  }
}

PM_INLINE void prefetch(const Row& row) {
  if (row.view == kContiguous) prefetch(row.data, row.size * size_of(row.dtype));
}

PM_INLINE void prefetch(const UpdateRow& row) {
  prefetch(row.weight, row.size * size_of(row.weight_type));
  prefetch(row.gradient, row.size * size_of(row.gradient_type));
  if (row.master) prefetch(row.master, row.size * row.master_width());
  for (const char* state : row.states) {
    if (state) prefetch(state, row.size * size_of(row.state_type));
  }
  for (const char* power : row.powers) {
    if (power) prefetch(power, 1);
  }
}

PM_INLINE void prefetch(const CopyScaleAddRow& row) {
  if (row.source) prefetch(row.source, row.size * size_of(row.source_type));
  prefetch(row.target, row.size * size_of(row.target_type));
}

// Calls body(index, chunk) for every chunk, on all threads.
template <class RowType, class Body>
void for_each_chunk(const Plan<RowType>& plan, Direction direction, Body body) {
  const Chunks<RowType> chunks = plan.chunks();
  const auto tasks = static_cast<int64_t>(plan.first_chunk_of_task.size()) - 1;
  parallel_for(tasks, [&](int64_t task) {
    if (direction == Direction::kBackward) task = tasks - 1 - task;
    const int64_t first = plan.first_chunk_of_task[task], last = plan.first_chunk_of_task[task + 1];
    for (int64_t index = first, row = chunks.row_of(first); index < last; ++index) {
      row += index == chunks.first_chunk[row + 1];
      const Chunk chunk = chunks.at(index, row);
      if (chunk.count < kChunkSize && row + kRowsAhead < chunks.row_count) {
        prefetch(chunks.rows[row + kRowsAhead]);
      }
      body(index, chunk);
    }
  });
}

Run run_of(const Row& row, const Chunk& chunk) {
  return {row.data + chunk.begin * size_of(row.dtype), chunk.count};
}

// Passes a strided chunk through a small buffer, so that the contiguous loops serve it too.
template <class Body>
void through_buffer(const Row& row, const View& view, const Chunk& chunk, bool write, Body body) {
  constexpr int kBufferSize = 1024;
  char buffer[kBufferSize * sizeof(double)];
  const int width = size_of(row.dtype);
  const auto copy = [&](int64_t begin, int count, bool back) {
    for (int done = 0; done < count;) {
      const int64_t along = view.rank ? view.sizes[0] - (begin + done) % view.sizes[0] : 1;
      const int run = static_cast<int>(std::min<int64_t>(along, count - done));
      char* scattered = row.data + view.offset_of(begin + done);
      with_type(row.dtype, [&](auto element) {
        for (int index = 0; index < run; ++index) {
          char* there = scattered + index * view.strides[0];
          char* here = buffer + (done + index) * width;
          memcpy(back ? there : here, back ? here : there, sizeof(element));
        }
      });
      done += run;
    }
  };
  for (int done = 0; done < chunk.count; done += kBufferSize) {
    const int count = std::min(kBufferSize, chunk.count - done);
    copy(chunk.begin + done, count, false);
    body(Run{buffer, count});
    if (write) copy(chunk.begin + done, count, true);
  }
}

// Pairwise, so that the error grows with the logarithm of the number of chunks.
double total_of(Order order, const double* partials, int64_t count) {
  if (count > 16) {
    return combine(order, total_of(order, partials, count / 2),
                   total_of(order, partials + count / 2, count - count / 2));
  }
  double total = 0;
  for (int64_t index = 0; index < count; ++index) total = combine(order, total, partials[index]);
  return total;
}

// A Team, see core/adaptive.h.
struct OneThread {
  int64_t first = 0, stride = 1;

  double total(Order, double value) const { return value; }
  void sync() const {}
};

class Copy : public Download {
 public:
  Copy(const double* source, int64_t count) : values_(source, source + count) {}
  std::vector<double> values() override { return values_; }

 private:
  std::vector<double> values_;
};

class CpuBackend : public Backend {
 public:
  void measure(const Table& table, MeasureOptions options, double* totals) override {
    const Order order = options.order;
    const Variant& variant = active_variant();
    const Plan<Row>& plan = table.plan();
    partials_.resize(plan.first_chunk.back());
    // Partials go to fixed slots, so the sum does not depend on which thread takes which chunk.
    for_each_chunk(plan, Direction::kForward, [&](int64_t index, const Chunk& chunk) {
      const Row& row = plan.rows[chunk.row];
      if (row.view == kContiguous) {
        partials_[index] = variant.measure(run_of(row, chunk), row.dtype, order);
        return;
      }
      const View& view = table.views()[row.view];
      double partial = 0;
      through_buffer(row, view, chunk, false, [&](Run run) {
        partial = combine(order, partial, variant.measure(run, row.dtype, order));
      });
      partials_[index] = order == Order::kMax ? partial : partial * view.repeats;
    });
    total_subtotals(table, options, totals);
  }

  void measure_exactly(const Table& table, MeasureOptions options, double* totals,
                       DigitsOutput output) override {
    const Variant& variant = active_variant();
    const Plan<Row>& plan = table.plan();
    partials_.resize(plan.first_chunk.back());
    exact_partials_.resize(plan.first_chunk.back());
    for_each_chunk(plan, Direction::kForward, [&](int64_t index, const Chunk& chunk) {
      const Row& row = plan.rows[chunk.row];
      ExactSum sum{};
      double non_finite = 0;
      const auto add = [&](Run run) {
        if (!variant.add_exactly(run, row.dtype, options.order, sum))
          non_finite += variant.measure(run, row.dtype, options.order);
      };
      const View* view = row.view == kContiguous ? nullptr : &table.views()[row.view];
      view ? through_buffer(row, *view, chunk, false, add) : add(run_of(row, chunk));
      sum.carry();
      exact_partials_[index] = view ? sum.times(view->repeats) : sum;
      partials_[index] = exact_partials_[index].rounded() + non_finite;
    });
    total_subtotals(table, options, totals);
    const auto& first = table.first_chunk_of_subtotal();
    for (int subtotal = 0; subtotal < table.subtotals(); ++subtotal) {
      ExactSum sum{};
      for (int64_t index = first[subtotal]; index < first[subtotal + 1]; ++index)
        sum.add_digits(exact_partials_[index].digits);
      output.write(subtotal, sum, totals[subtotal], first[subtotal + 1] > first[subtotal]);
    }
  }

  void replica_checksum(const Table& table, Order order, ReplicaChecksumOutput output) override {
    const std::vector<Row>& rows = table.plan().rows;
    double sum = 0;
    for (size_t row = 0; row < rows.size(); ++row) {
      output.rows[row] = total_of_row(table, order, row);
      output.rows[rows.size() + row] = rows[row].tag;
      sum += replica_checksum_term(rows[row].weight, output.rows[row]);
    }
    output.write(sum);
  }

  void total_slots(const Table& table, Order order, SlotsOutput output) override {
    const std::vector<Row>& rows = table.plan().rows;
    output.flag_and_totals[0] = output.flag;
    double* totals = output.flag_and_totals + 1;
    std::fill_n(totals, output.slots, 0);
    for (size_t row = 0; row < rows.size(); ++row) {
      if (output.takes(rows[row])) totals[rows[row].slot] = total_of_row(table, order, row);
    }
  }

  void decide(const Table& table, Totals totals, ClipRule rule, bool then_scale,
              ClipResult* clip_result) override {
    *clip_result = rule.decide(totals);
    if (clip_result->skip) clip_result->culprit = culprit(table);
    if (then_scale) scale(table, {clip_result->factor});
  }

  void decide(const Table& table, Totals totals, const Decider& decider, bool then_scale,
              Decision* decision) override {
    decider.decide(OneThread{}, totals, decision);
    ClipResult& clip_result = decision->clip_result;
    if (clip_result.skip) clip_result.culprit = culprit(table);
    if (then_scale && !clip_result.skip)
      scale_rows(table, clip_result.factor, decider.adaptive.tensor_factors);
  }

  void scale(const Table& table, Scalar factor) override {
    scale_rows(table, factor.get(), nullptr);
  }

  void update(const UpdateTable& table, UpdateRule rule, StepInputs inputs) override {
    if (inputs.skip()) return;
    const Variant& variant = active_variant();
    const std::vector<UpdateRow>& rows = table.plan().rows;
    const double rate = inputs.rate.get();
    inputs.slots = table.slots().data();
    const auto finish = with_rule(rule, [](auto both) { return &decltype(both)::finish; });
    for_each_chunk(table.plan(), Direction::kBackward, [&](int64_t, const Chunk& chunk) {
      const UpdateRow& row = rows[chunk.row];
      inputs.for_each_part(chunk, [&](const Chunk& part, double factor) {
        if (table.pieces().empty()) {
          if (!row.is_matrix) variant.update(rule, row, part, rate, factor);
          return;
        }
        const Piece& piece = table.pieces()[chunk.row];
        const int64_t begin = piece.first + part.begin, end = begin + part.count;
        if (rule == UpdateRule::kMomentum) flag_gradient(row, piece, begin, end, 1);
        if (rule == UpdateRule::kNormalise && is_idle(row, piece)) factor = kIdle;
        for (int64_t index = begin; index < end;) {
          const auto count = static_cast<int>(std::min(
              {end - index, piece.source.left_in_line(index), piece.target.left_in_line(index)}));
          variant.update(rule, row.from(piece, index), {0, 0, count}, rate, factor);
          index += count;
        }
      });
      if (row.size <= kChunkSize) finish(row);  // while it is in the cache
    });
    for (const UpdateRow& row : rows) {
      if (row.size > kChunkSize) finish(row);
    }
  }

  void copy_scale_add(const CopyScaleAddTable& table) override {
    const Variant& variant = active_variant();
    for_each_chunk(table.plan(), Direction::kForward, [&](int64_t, const Chunk& chunk) {
      variant.copy_scale_add(table.plan().rows[chunk.row], chunk);
    });
  }

  // One thread will do: on the host it runs only when ranks make a plan.
  void fingerprint(FingerprintInput input, double* parts) override {
    std::fill_n(parts, kFingerprintParts, 0.0);
    parts[0] = input.sum(0, input.size, 1);
  }

  std::unique_ptr<Download> download(const double* source, int64_t count) override {
    return std::make_unique<Copy>(source, count);
  }

 private:
  void total_subtotals(const Table& table, MeasureOptions options, double* totals) const {
    const auto& first = table.first_chunk_of_subtotal();
    for (int subtotal = 0; subtotal < table.subtotals(); ++subtotal) {
      const int64_t count = first[subtotal + 1] - first[subtotal];
      const double total = total_of(options.order, partials_.data() + first[subtotal], count);
      totals[subtotal] = options.outgoing(subtotal, total);
    }
  }

  double total_of_row(const Table& table, Order order, size_t row) const {
    const std::vector<int64_t>& first = table.plan().first_chunk;
    return total_of(order, &partials_[first[row]], first[row + 1] - first[row]);
  }

  static void scale_rows(const Table& table, double global, const double* tensor_factors) {
    if (global == 1 && !tensor_factors) return;
    const Variant& variant = active_variant();
    // Backward, to start on what the norm pass has left in the cache.
    for_each_chunk(table.plan(), Direction::kBackward, [&](int64_t, const Chunk& chunk) {
      const Row& row = table.plan().rows[chunk.row];
      const double factor = row.factor(global, tensor_factors);
      if (factor == 1) return;
      const auto body = [&](Run run) { variant.scale(run, row.dtype, factor); };
      if (row.view == kContiguous) return body(run_of(row, chunk));
      through_buffer(row, table.views()[row.view], chunk, true, body);
    });
  }

  int32_t culprit(const Table& table) const {
    const Chunks<Row> chunks = table.plan().chunks();
    int32_t tag = kNoCulprit;
    for (int64_t index = 0; index < chunks.count; ++index) {
      if (!is_finite(partials_[index])) tag = std::min(tag, chunks.rows[chunks.row_of(index)].tag);
    }
    return tag;
  }

  std::vector<double> partials_;
  std::vector<ExactSum> exact_partials_;
};

}  // namespace

std::unique_ptr<Backend> make_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace paddle_moe::cpu
