// Compact state has the portable loops' bits on every backend, however its arrays are cut.
#include "checks.h"
#include "cpu/variants.h"

namespace paddle_moe {
namespace {

constexpr int64_t kSize = 3001;

struct State {
  std::vector<uint16_t> arrays[5];  // weight, remainder and moments
  float powers[2][2] = {{0x1p-63f, 0.5f}, {0x1p-63f, 0.5f}};

  UpdateRow row(const Array& gradient, int64_t begin, int64_t end, bool has_maximum) {
    const auto at = [&](int which) { return reinterpret_cast<char*>(&arrays[which][begin]); };
    UpdateRow made{at(0),
                   at(1),
                   gradient.data + begin * size_of(gradient.dtype),
                   {at(2), at(3), has_maximum ? at(4) : nullptr}};
    for (int which : {0, 1})
      made.powers[which] = reinterpret_cast<char*>(&powers[begin > 0][which]);
    made.size = end - begin;
    made.settings = {1, 0.1, 0, 0, 0.6, 0.999, 1e-8};
    made.weight_type = made.state_type = DType::kBFloat16, made.gradient_type = gradient.dtype;
    made.follows_weight = made.has_remainder = true;
    return made;
  }
};

}  // namespace

void check_compact_state(Backend& backend, UpdateTable& table) {
  for (const UpdateRule rule : {UpdateRule::kAdam, UpdateRule::kAmsGrad}) {
    State found;
    for (auto& each : found.arrays) each.resize(kSize);
    for (int64_t index = 0; index < kSize; ++index) {
      found.arrays[0][index] = index % 7 ? random_bits() & 0xbfff : 0;
      found.arrays[1][index] = random_bits();
    }
    const State start = found;
    State expected = found;
    for (int step = 0; step < 4; ++step) {
      const Array gradient(step % 2 ? DType::kFloat32 : DType::kBFloat16, kSize);
      const bool has_maximum = rule == UpdateRule::kAmsGrad;
      table.begin();
      table.add(found.row(gradient, 0, 1027, has_maximum));
      table.add(found.row(gradient, 1027, kSize, has_maximum));
      table.finish();
      const ClipResult clip_result{1, 1, 0};
      backend.update(table, rule, {{1e-3}, &clip_result, {}});
      backend.download(&clip_result.norm, 1)->values();
      const UpdateRow whole = expected.row(gradient, 0, kSize, has_maximum);
      cpu::kPortable.update(rule, whole, {0, 0, kSize}, 1e-3, 1);
      AdamFamily<float, false>::finish(whole);
    }
    for (int which = 0; which < 5; ++which) CHECK(found.arrays[which] == expected.arrays[which]);
    CHECK(found.arrays[1] != start.arrays[1] && found.arrays[3] != start.arrays[3]);
    for (const uint16_t bits : found.arrays[0]) CHECK(is_finite(widen(BFloat16{bits})));
  }
}

}  // namespace paddle_moe
