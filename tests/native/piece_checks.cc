// Muon's passes change the elements of their pieces, and no others.
#include "checks.h"

namespace paddle_moe {
namespace {

constexpr int64_t kPitch = 72, kLines = 1000;

void check_piece(Backend& backend, UpdateTable& table, DType dtype, Lines lines, int64_t first) {
  const DType wide = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
  const int64_t size = kPitch * kLines, count = lines.width * kLines - first - 3;
  const Array weight(dtype, size), gradient(dtype, size), momentum(wide, size);
  const Array summed(wide, count + 2), direction(dtype, count);
  memset(summed.data + count * size_of(wide), 0, 2 * size_of(wide));  // the flags
  const Lines line{-first, 1 << 30, 1 << 30};
  const auto run = [&](UpdateRule rule, const UpdateRow& row, Piece piece, double factor) {
    table.begin();
    table.add(row);
    table.finish();
    table.set_pieces({piece});
    table.set_slots({Slots{0}});
    backend.update(table, rule, {{0.5}, nullptr, {}, &factor});
    backend.download(&factor, 1)->values();
  };
  const auto row_of = [&](const Array& target, const Array& source, char* state) {
    UpdateRow row{target.data, nullptr, source.data, {state}};
    row.size = count, row.settings = {1, 0.1, 0, 0, 0.75, 1, 3}, row.clipped = true;
    row.weight_type = target.dtype, row.gradient_type = source.dtype, row.state_type = wide;
    return row;
  };
  run(UpdateRule::kMomentum, row_of(summed, gradient, momentum.data),
      {first, lines, line, count + 1, 1}, 2);
  run(UpdateRule::kNormalise, row_of(direction, summed, nullptr), {first, line, line, count, 2},
      16);
  run(UpdateRule::kMove, row_of(weight, direction, nullptr), {first, line, lines}, 1);

  for (int64_t at = 0, index = -first; at < size; ++at) {
    const int64_t column = at % kPitch - lines.offset;
    const int64_t own = column >= 0 && column < lines.width ? index++ : -1;
    if (own < 0 || own >= count) {
      CHECK(weight.at(at) == weight.start[at] && momentum.at(at) == momentum.start[at]);
      continue;
    }
    const long double added = 0.5 * gradient.start[at], moment = 0.75 * momentum.start[at] + added;
    CHECK(momentum.is_near(at, moment, 1e-6));
    CHECK(direction.is_near(own, (0.75 * moment + added) / 4, 1e-6));
    CHECK(weight.is_near(at, 0.95 * weight.start[at] - 1.5 * direction.at(own), 1e-6));
  }

  CHECK(summed.at(count) == 0 && summed.at(count + 1) == 1);
  memset(gradient.data, 0, size * size_of(dtype));
  run(UpdateRule::kMomentum, row_of(summed, gradient, momentum.data),
      {first, lines, line, count, 1}, 2);
  run(UpdateRule::kNormalise, row_of(direction, summed, nullptr), {first, line, line, count, 1}, 9);
  for (int64_t at = 0; at < count; ++at) CHECK(direction.at(at) == 0);
}

}  // namespace

void check_pieces(Backend& backend, UpdateTable& table) {
  for (const DType dtype : kTypes) {
    check_piece(backend, table, dtype, {8, 40, kPitch}, 16);
    check_piece(backend, table, dtype, {33, 39, kPitch}, 5);
    check_piece(backend, table, dtype, {1, 1, kPitch}, 0);
  }
  table.set_pieces({});
}

}  // namespace paddle_moe
