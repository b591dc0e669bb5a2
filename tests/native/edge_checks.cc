// The places where a kernel changes from its fast loop to its slow one.
#include "checks.h"

namespace paddle_moe {
namespace {

constexpr int mantissa_bits(DType dtype) {
  return dtype == DType::kFloat16 ? 10 : dtype == DType::kBFloat16 ? 7 : 23;
}
constexpr int least_exponent(DType dtype) {
  return dtype == DType::kFloat16 ? -24 : -126 - mantissa_bits(dtype);
}

// Every alignment of the two arrays, and sizes that end just before and after a vector, a block's
// part of a chunk, and a chunk. The factor is a power of two, so that a copy has one right value.
void check_ragged_copies(Backend& backend, CopyScaleAddTable& table, DType from, DType to,
                         bool adds, bool is_one_table) {
  constexpr int64_t kPart = kChunkSize / 4;
  constexpr struct {
    int source_skew, target_skew;
    int64_t size;
  } kCases[] = {{0, 0, 7}, {0, 0, 8},         {0, 0, kPart - 1}, {0, 0, kChunkSize + kPart + 9},
                {0, 1, 9}, {1, 0, kPart + 1}, {4, 4, 1031},      {4, 0, 1031},
                {2, 6, 33}};
  std::vector<std::pair<Array, Array>> pairs;
  table.begin();
  const auto run = [&] {
    const double anything = 0;
    table.finish();
    backend.copy_scale_add(table);
    backend.download(&anything, 1)->values();
    table.begin();
  };
  for (const auto& [source_skew, target_skew, size] : kCases) {
    const auto& [source, target] =
        pairs.emplace_back(Array(from, size, source_skew), Array(to, size, target_skew));
    table.add({source.data, target.data, size, 0.5, nullptr, from, to, adds});
    if (!is_one_table) run();
  }
  if (is_one_table) run();
  for (const auto& [source, target] : pairs) {
    for (int64_t at = 0; at < target.size; ++at)
      CHECK(target.is_near(at, source.start[at] / 2 + adds * target.start[at], adds * 1e-6));
  }
}

// Compares every digit of the sum. Each array is one subtotal, and counts `repeats` times.
void check_digits(Backend& backend, Table& table, Order order, const std::vector<Array>& arrays,
                  int64_t repeats = 1) {
  const int count = arrays.size();
  std::vector<BitSum> expected(count);
  table.begin();
  for (int which = 0; which < count; ++which) {
    const Array& array = arrays[which];
    const int64_t sizes[] = {repeats, array.size}, steps[] = {0, 1};
    table.add(Region::of(array.data, size_of(array.dtype), 2, sizes, steps), array.dtype,
              {which, 0, true});
    for (int64_t index = 0; index < array.size; ++index) {
      for (int bit = 0; repeats >> bit; ++bit) {
        if (repeats >> bit & 1) expected[which].add(ldexp(term(order, array.at(index)), bit));
      }
    }
  }
  table.finish(count, false);
  std::vector<double> totals(count), digits(count * kDigits);
  backend.measure_exactly(table, {order, false}, totals.data(), {digits.data(), count});
  backend.download(totals.data(), 1)->values();
  for (int which = 0; which < count; ++which) {
    CHECK(totals[which] == expected[which].rounded());
    CHECK(expected[which].has_digits(&digits[which * kDigits]));
  }
}

// A large value fixes the window. Beside it is one with all its bits set, at each distance in turn,
// so that one of them has its last bit in the window's last place, and the next just under it.
void check_window(Backend& backend, Table& table, Order order, DType dtype, double large) {
  std::vector<Array> arrays;
  const double full = 2 - ldexp(1, -mantissa_bits(dtype));
  const int window = dtype == DType::kFloat32 ? 62 : 31, edge = window - mantissa_bits(dtype);
  for (int below = edge - 5; below <= edge + 2; ++below) {
    Array& array = arrays.emplace_back(dtype, 3);
    array.set(0, large), array.set(1, -ldexp(full, ilogb(large) - below)), array.set(2, 0);
  }
  check_digits(backend, table, order, arrays);
}

// Subnormals alone, beside the least normal value, and beside an ordinary one.
void check_subnormals(Backend& backend, Table& table, Order order, DType dtype) {
  std::vector<Array> arrays;
  const int bits = mantissa_bits(dtype);
  for (const double beside : {0.0, ldexp(1, least_exponent(dtype) + bits), 1.0}) {
    Array& array = arrays.emplace_back(dtype, 67);
    for (int64_t index = 0; index < array.size; ++index) {
      const double units = index % 2 ? 1 : random_bits() % (1 << bits);
      array.set(index, index % 16 == 5 ? beside : ldexp(units, least_exponent(dtype)));
    }
  }
  check_digits(backend, table, order, arrays);
}

// Every value is the largest of its binade, which takes a thread's integer nearest to overflow.
void check_full_tiles(Backend& backend, Table& table, Order order, DType dtype, int64_t repeats) {
  std::vector<Array> arrays;
  for (const int exponent : {0, dtype == DType::kFloat16 ? 15 : 127}) {
    Array& array = arrays.emplace_back(dtype, exponent ? 41 : kChunkSize + 3);
    for (int64_t index = 0; index < array.size; ++index)
      array.set(index, ldexp(2 - ldexp(1, -mantissa_bits(dtype)), exponent));
  }
  check_digits(backend, table, order, arrays, repeats);
}

}  // namespace

void check_edges(Backend& backend, Table& table, CopyScaleAddTable& copy_table) {
  for (const DType from : kTypes) {
    for (const DType to : kTypes)
      check_ragged_copies(backend, copy_table, from, to, from <= to, true);
  }
  for (const bool adds : {false, true})
    check_ragged_copies(backend, copy_table, DType::kBFloat16, DType::kFloat32, adds, false);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    for (const Order order : {Order::kL2, Order::kL1}) {
      for (const double large : {8192.0, 24576.0})
        check_window(backend, table, order, dtype, large);
      // Around the least unit that a float can scale by.
      if (dtype != DType::kFloat16) {
        for (const int exponent : {-95, -96, -97, -64, -65, -66})
          check_window(backend, table, order, dtype, ldexp(1, exponent));
      }
      check_subnormals(backend, table, order, dtype);
      for (const int64_t repeats : {int64_t{1}, int64_t{3}, (int64_t{1} << 33) + 1})
        check_full_tiles(backend, table, order, dtype, repeats);
    }
  }
}

}  // namespace paddle_moe
