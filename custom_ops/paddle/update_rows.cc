#include "paddle/update_rows.h"

namespace paddle_moe {

using Slot = ParameterTensors::Slot;

UpdateRow row_of(const ParameterTensors& tensors, UpdateRule rule, const Settings& settings,
                 bool clipped, const Namer& name_of_parameter, size_t position,
                 CommonDevice& device) {
  static constexpr const char* kSlotNames[Slot::kSlots] = {
      "The value",         "The gradient",        "The master weight", "The first moment",
      "The second moment", "The amsgrad maximum", "The beta1 power",   "The beta2 power"};
  const Namer name = [&name_of_parameter](size_t code) {
    return kSlotNames[code % Slot::kSlots] + (" of " + name_of_parameter(code / Slot::kSlots));
  };
  const size_t code = position * Slot::kSlots;
  if (tensors.is_matrix) rule = UpdateRule::kMomentum;
  const int states = with_rule(rule, [](auto both) { return decltype(both)::InFloat::kStates; });

  UpdateRow row{};
  Elements weight = elements_of(*tensors.slots[Slot::kWeight], name, code);
  if (!tensors.slice.cut(weight)) {
    throw std::invalid_argument(name(code) + " is strided, or is smaller than its slice.");
  }
  const bool in_double = weight.dtype == DType::kFloat64;
  const DType wide = in_double ? DType::kFloat64 : DType::kFloat32;
  bool in_place = weight.contiguous;

  const auto take = [&](int slot, int64_t size, const DType* required) {
    if (!tensors.slots[slot]) throw std::invalid_argument(name(code + slot) + " is missing.");
    const Elements elements =
        elements_of(*tensors.slots[slot], name, code + slot, slot == Slot::kMaster);
    if (elements.size != size) {
      throw std::invalid_argument(name(code + slot) + " has " + std::to_string(elements.size) +
                                  " elements, where " + std::to_string(size) + " are needed.");
    }
    if (required ? elements.dtype != *required : (elements.dtype == DType::kFloat64) != in_double) {
      throw WrongType(name(code + slot) + " has dtype " +
                      phi::DataTypeToString(tensors.slots[slot]->dtype()) +
                      ", which does not go with the parameter's " +
                      phi::DataTypeToString(tensors.slots[Slot::kWeight]->dtype()) + ". Use " +
                      (in_double ? "float64." : "float32."));
    }
    in_place &= elements.contiguous && (weight.size == 0 || elements.device == weight.device);
    return elements;
  };

  const Elements gradient = take(Slot::kGradient, weight.size, nullptr);
  if (tensors.slots[Slot::kMaster] && size_of(weight.dtype) == 2) {
    row.has_remainder = weight.dtype == DType::kBFloat16 &&
                        tensors.slots[Slot::kMaster]->dtype() == phi::DataType::INT16;
    row.master = take(Slot::kMaster, weight.size, row.has_remainder ? &weight.dtype : &wide).data;
    row.follows_weight = true;
  }
  row.state_type = wide;
  for (int state = 0; state < states; ++state) {
    const Elements elements =
        take(Slot::kState + state, weight.size, state ? &row.state_type : nullptr);
    row.states[state] = elements.data;
    row.state_type = elements.dtype;
    if (elements.dtype == DType::kFloat16) {
      throw WrongType(name(code + Slot::kState) +
                      " is float16, in which small squares vanish. Use float32.");
    }
  }
  for (int power = 0; power < std::min(states, 2); ++power) {
    row.powers[power] = take(Slot::kPower + power, 1, &wide).data;
  }
  if (in_place && weight.size > 0) device.include(weight.device, name, code);
  row.weight = weight.data;
  row.gradient = gradient.data;
  row.size = in_place ? weight.size : kNeedsCopies;
  row.settings = settings;
  row.weight_type = weight.dtype;
  row.gradient_type = gradient.dtype;
  row.clipped = clipped;
  row.is_matrix = tensors.is_matrix;
  return row;
}

}  // namespace paddle_moe
