// What every backend computes, against long double.
#include <algorithm>
#include <utility>

#include "checks.h"

namespace paddle_moe {
namespace {

std::vector<Array> awkward_arrays(double scale) {
  std::vector<Array> arrays;
  for (const DType dtype : kTypes) {
    const double fitting = dtype == DType::kFloat16 ? 1 : scale;
    for (const int64_t size : {1, 7, 257, 4099})
      arrays.emplace_back(dtype, size, size % 3 == 1, 1, fitting);
    arrays.emplace_back(dtype, kChunkSize + 8193, 0, 1, fitting);
    arrays.emplace_back(dtype, 1500, 1, 3, fitting);
  }
  return arrays;
}

void check_clip(Backend& backend, Table& table, Order order, double scale) {
  std::vector<Array> arrays = awkward_arrays(scale);
  long double expected[2] = {}, replica_checksum = 0.5;
  std::vector<long double> of_array(arrays.size());
  table.begin();
  for (int32_t index = 0; index < static_cast<int32_t>(arrays.size()); ++index) {
    arrays[index].add_to(table, {index % 2, index, index % 5 != 0, index % 3 - 1.0f});
    for (const long double value : arrays[index].start) {
      for (long double* total : {&expected[index % 2], &of_array[index]}) {
        *total = order == Order::kMax ? fmaxl(*total, fabsl(value))
                                      : *total + powl(fabsl(value), static_cast<int>(order));
      }
    }
    replica_checksum += (index % 3 - 1) * (logl(of_array[index]) + 100);
  }
  table.finish(2 + kExtraTotals, true);
  double totals[2 + kExtraTotals], parts[2], norm;
  std::vector<double> rows(2 * arrays.size());
  ClipResult clip_result;
  bool overflow = false;
  const auto clip = [&](double limit) {
    backend.measure(table, {order, false, {false, &overflow}, 2 + kOverflow}, totals);
    backend.replica_checksum(table, order, {0.5, parts, rows.data()});
    backend.decide(table, {totals, 2, true}, ClipRule{limit, order, true}, true, &clip_result);
    norm = backend.download(&clip_result.norm, 1)->values()[0];
  };
  const long double all =
      order == Order::kMax ? fmaxl(expected[0], expected[1]) : expected[0] + expected[1];
  clip(0.3 * (order == Order::kL2 ? sqrtl(all) : all));
  for (int subtotal = 0; subtotal < 2; ++subtotal)
    CHECK(fabsl(totals[subtotal] / expected[subtotal] - 1) < 1e-6);
  CHECK(fabsl(parts[0] - parts[1] - replica_checksum) < 1e-5 && parts[0] * parts[1] == 0);
  for (size_t which = 0; which < arrays.size(); ++which) {
    CHECK(fabsl(rows[which] / of_array.at(rows[arrays.size() + which]) - 1) < 1e-6);
    const Array& array = arrays[which];
    for (int64_t index = 0; index < array.size; ++index) {
      CHECK(array.is_near(index, array.start[index] * (which % 5 ? 0.3 : 1)));
    }
  }
  if (order == Order::kL1) return;

  const long double before = arrays[1].at(0);
  if (order == Order::kMax) {
    overflow = true;
    clip(0);
    CHECK(norm > 0 && clip_result.skip && clip_result.culprit == kNoCulprit &&
          arrays[1].at(0) == before);
    overflow = false;
  }
  arrays[16].set(kChunkSize + 5, NAN);
  arrays[21].set(0, INFINITY);
  clip(0);
  CHECK(norm != norm && clip_result.skip && arrays[1].at(0) == before);
  CHECK(clip_result.culprit == 16);
}

void check_update(Backend& backend, UpdateTable& table, UpdateRule rule, bool skip) {
  const int states = rule == UpdateRule::kSgd ? 0 : rule == UpdateRule::kAdam ? 2 : 3;
  std::vector<std::vector<Array>> all;  // weight, gradient, master, powers, states
  table.begin();
  for (const DType dtype : kTypes) {
    for (const int64_t size : {int64_t{1}, int64_t{1029}, kChunkSize + 21}) {
      const DType wide = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
      std::vector<Array>& own = all.emplace_back();
      own.emplace_back(dtype, size, size == 1029);
      own.emplace_back(size == 1029 ? wide : dtype, size);
      own.emplace_back(wide, size);
      own.emplace_back(wide, 2);
      own[3].set(0, 0.5), own[3].set(1, 0.75);
      UpdateRow row{own[0].data, dtype != wide && size > 1 ? own[2].data : nullptr, own[1].data};
      for (int state = 0; state < states; ++state)
        row.states[state] = own.emplace_back(wide, size, 0, 1, 0).data;
      if (states) row.powers[0] = own[3].data, row.powers[1] = own[3].data + size_of(wide);
      row.size = size;
      row.settings = {size == 1029 ? 0.25 : 0.5, states ? 0.25 : 0, 0, 0, 0.5, 0.75, 0.125};
      row.weight_type = dtype, row.gradient_type = own[1].dtype, row.state_type = wide;
      row.clipped = true;
      row.follows_weight = row.master && size > kChunkSize;
      for (int64_t index = 0; row.follows_weight && index < size; ++index) {
        // Even elements are their masters, rounded. Odd ones have been set by hand.
        own[0].set(index, index % 2 ? 64 : own[2].start[index]);
        if (index % 2 && !skip) own[2].start[index] = 64;
      }
      table.add(row);
    }
  }
  table.finish();
  const ClipResult clip_result{10, 0.5, static_cast<double>(skip)};
  backend.update(table, rule, {{0.2}, &clip_result, {}});
  backend.download(&clip_result.norm, 1)->values();
  for (size_t which = 0; which < all.size(); ++which) {
    const std::vector<Array>& own = all[which];
    const Array& source = table.plan().rows[which].master ? own[2] : own[0];
    const long double rate = source.size == 1029 ? 0.05 : 0.1;
    CHECK(own[3].at(0) == (states && !skip ? 0.25 : 0.5));
    for (int64_t index = 0; index < source.size; ++index) {
      const long double weight = source.start[index], gradient = own[1].start[index] * 0.5;
      const long double expected =
          states ? weight * (1 - rate / 4) - rate * gradient / (fabsl(gradient) + 0.125)
                 : weight - rate * gradient;
      CHECK(skip ? source.at(index) == weight : source.is_near(index, expected, 1e-6));
      CHECK(skip || own[0].is_near(index, expected, 1e-6));
      CHECK(!states || own[4].is_near(index, skip ? 0 : gradient * 0.5));
    }
  }
}

// Between all types, from zeros, and in place. A table of one row goes another way on CUDA.
void check_copy_scale_add(Backend& backend, CopyScaleAddTable& table, bool adds, size_t rows) {
  std::vector<std::pair<Array, Array>> pairs;
  const double second_factor = 0.5;
  table.begin();
  for (size_t index = 0; index < rows; ++index) {
    const int64_t size = index % 5 ? 1 + 37 * index : kChunkSize + 2100;
    const auto& [source, target] =
        pairs.emplace_back(Array(kTypes[index % 4], size, 1), Array(kTypes[index / 4 % 4], size));
    const char* from = index == 16 ? nullptr : index == 20 ? target.data : source.data;
    const DType type = index == 20 ? target.dtype : source.dtype;
    table.add({from, target.data, size, 2.0 + index % 3, &second_factor, type, target.dtype, adds});
  }
  table.finish();
  backend.copy_scale_add(table);
  backend.download(&second_factor, 1)->values();
  for (size_t index = 0; index < rows; ++index) {
    const auto& [source, target] = pairs[index];
    for (int64_t at = 0; at < target.size; ++at) {
      const long double value = index == 16 ? 0 : (index == 20 ? target : source).start[at];
      CHECK(target.is_near(at, value * (1 + index % 3 / 2.0) + adds * target.start[at], 1e-6));
    }
  }
}

void check_fingerprint(Backend& backend, DType dtype, int64_t size) {
  const Array array(dtype, size);
  const int width = size_of(dtype);
  std::vector<double> parts(kFingerprintParts, -1);
  backend.fingerprint({array.data, size, width}, parts.data());
  uint32_t found = 0, expected = 0;
  for (const double part : backend.download(parts.data(), parts.size())->values())
    found += static_cast<uint64_t>(part);
  for (int64_t at = 0; at < size; ++at) {
    uint64_t bits = 0;
    memcpy(&bits, array.data + at * width, width);
    expected += fingerprint_term(bits, at);
  }
  CHECK(found == expected && found != 0);
}

// Subtotal 0 has the arrays, subtotal 1 a tie that at most the smallest float breaks.
void check_exact(Backend& backend, Table& table, Order order, int top, int width) {
  std::vector<Array> arrays;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    arrays.emplace_back(dtype, dtype == DType::kFloat32 ? kChunkSize + 77 : 4099, 1);
    arrays.emplace_back(dtype, 300, 0, 3);
  }
  for (Array& array : arrays) {
    const int own_top = array.dtype == DType::kFloat16 ? std::min(top, 15) : top;
    for (int64_t index = 0; index < array.size; ++index) {
      const double mantissa = std::uniform_real_distribution(-1.99, 1.99)(random_bits);
      array.set(index, ldexp(mantissa, own_top - static_cast<int>(random_bits() % (width + 1))));
    }
  }
  Array& tie = arrays.emplace_back(DType::kFloat32, 4);
  const int half = order == Order::kL2 ? -27 : -54;
  tie.set(0, 1), tie.set(1, ldexp(1, half)), tie.set(2, ldexp(1, half));
  tie.set(3, width % 2 * 0x1p-149);

  BitSum expected[2];
  table.begin();
  for (const Array& array : arrays) {
    array.add_to(table, {&array == &tie, 0, true});
    for (int64_t index = 0; index < array.size; ++index)
      expected[&array == &tie].add(term(order, array.at(index)));
  }
  const int64_t repeats = 5, no_step = 0;
  table.add(Region::of(arrays[4].data, 4, 1, &repeats, &no_step), DType::kFloat32, {0, 0, true});
  for (int time = 0; time < repeats; ++time) expected[0].add(term(order, arrays[4].at(0)));
  table.finish(2 + kExtraTotals, false);
  double totals[2 + kExtraTotals], digits[2 * kDigits];
  Decision decision;
  backend.measure_exactly(table, {order, false}, totals, {digits, 2});
  backend.decide(table, {totals, 1, false}, Decider{{kNoLimit, order, true}, digits}, true,
                 &decision);
  backend.download(totals, 1)->values();
  CHECK(totals[0] == expected[0].rounded() && totals[1] == 1 + width % 2 * 0x1p-52);
  CHECK(decision.clip_result.norm == root(order, totals[0]));
  CHECK(expected[0].has_digits(digits));
}

// A stack of 300 experts of 113 ones, of which two spike. Its slice begins inside the first.
void check_adaptive(Backend& backend, Table& table, UpdateTable& updates, bool is_skipped) {
  constexpr int kExperts = 300, kSize = 113, kBegin = 13, kWindow = 600;
  const Slots slots{0, kSize, kBegin, kExperts - 1};
  Array gradient(DType::kFloat32, kExperts * kSize - kBegin), weight(gradient.dtype, gradient.size);
  for (int64_t index = 0; index < gradient.size; ++index)
    gradient.set(index, slots.at(index) % 290 == 0 ? 8 : 1), weight.set(index, 0);
  table.begin();
  for (int64_t begin = 0, count; begin < gradient.size; begin += count) {
    count = slots.count_from(begin, gradient.size - begin);
    const auto slot = static_cast<int32_t>(slots.at(begin));
    table.add(gradient.data + 4 * begin, count, gradient.dtype, {0, 0, true, 0, slot});
  }
  table.finish(1, true);

  const double usual = sqrt(kSize), left = sqrt(kSize * kExperts);
  std::vector<double> history(1 + kExperts, usual), window(1 + kWindow, is_skipped ? 1 : 1000);
  std::vector<double> of_slots(1 + kExperts, NAN), factors(kExperts);
  double total, moments[] = {1, left / 2, 0};
  window[0] = kWindow + 2, history[0] = 0;
  Decider decider{{left / 4, Order::kL2, true}};
  decider.adaptive = {{{RuleKind::kAdaGC, {1, 0.5, 0}, history.data()},
                       {RuleKind::kSkipSpikes, {kWindow, 6}, window.data()},
                       {RuleKind::kZClip, {0.5, 2, 1}, moments}},
                      3,
                      kExperts,
                      &of_slots[1],
                      factors.data()};
  Decision decision;
  backend.measure(table, {Order::kL2, false}, &total);
  backend.total_slots(table, Order::kL2, {of_slots.data(), kExperts, 1, true});
  backend.decide(table, {&total, 1, false}, decider, false, &decision);
  UpdateRow row{weight.data, nullptr, gradient.data};
  row.size = weight.size, row.settings.rate_scale = 1, row.clipped = true;
  row.weight_type = row.gradient_type = row.state_type = DType::kFloat32;
  updates.begin(), updates.add(row), updates.finish(), updates.set_slots({slots});
  backend.update(updates, UpdateRule::kSgd, {{-1}, &decision.clip_result, {}, factors.data()});
  backend.download(&total, 1)->values();

  CHECK(of_slots[0] == 1 && of_slots[1] == 6400 && of_slots[2] == kSize);
  CHECK(fabs(window[3] / left - 1) < 1e-12 && window[0] == kWindow + 3);
  CHECK(decision.clip_result.skip == is_skipped && moments[0] == 2 - is_skipped);
  CHECK(history[0] == !is_skipped && fabs(history[291] / usual - 1) < 1e-12);
  const auto applied = [&](int64_t index) { return slots.at(index) == 0 ? usual / 40 : 0.25; };
  for (int64_t index = 0; index < weight.size; ++index)
    CHECK(weight.is_near(index, is_skipped ? 0 : applied(index)));

  std::fill(window.begin() + 1, window.end(), is_skipped ? 1 : 1000);
  backend.decide(table, {&total, 1, false}, decider, true, &decision);
  backend.download(&total, 1)->values();
  for (int64_t index = 0; index < weight.size; ++index)
    CHECK(is_skipped ? gradient.at(index) >= 1 : gradient.is_near(index, applied(index)));
}

}  // namespace

void check_backend(Backend& backend) {
  Table table;
  for (const Order order : {Order::kL2, Order::kL1, Order::kMax})
    check_clip(backend, table, order, 1);
  check_clip(backend, table, Order::kL2, 1e30);
  UpdateTable updates;
  for (const UpdateRule rule : {UpdateRule::kSgd, UpdateRule::kAdam, UpdateRule::kAmsGrad})
    check_update(backend, updates, rule, false);
  check_update(backend, updates, UpdateRule::kAdam, true);
  check_compact_state(backend, updates);
  check_pieces(backend, updates);
  for (const auto& [top, width] :
       {std::pair(0, 1), {-3, 38}, {-3, 44}, {127, 10}, {-126, 23}, {127, 277}})
    check_exact(backend, table, Order::kL2, top, width);
  for (const int width : {30, 277}) check_exact(backend, table, Order::kL1, 100, width);
  for (const bool is_skipped : {false, true}) check_adaptive(backend, table, updates, is_skipped);
  for (const DType dtype : kTypes) check_fingerprint(backend, dtype, 1029);
  check_fingerprint(backend, DType::kFloat32, 140'001);
  CopyScaleAddTable copy_table;
  for (const size_t rows : {22, 1}) {
    for (const bool adds : {false, true}) check_copy_scale_add(backend, copy_table, adds, rows);
  }
  check_edges(backend, table, copy_table);
}

}  // namespace paddle_moe
