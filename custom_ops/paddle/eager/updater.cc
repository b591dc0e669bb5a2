#include "paddle/eager/updater.h"

namespace paddle_moe {
namespace {

std::vector<uint64_t> versions_of(const py::function& dicts) {
  std::vector<uint64_t> versions;
  for (const py::dict& dict : dicts().cast<std::vector<py::dict>>())
    versions.push_back(version_of(dict.ptr()));
  return versions;
}

}  // namespace

py::list Updater::load(const py::list& groups, Source source, const py::function& ask,
                       const std::vector<GroupSettings>& settings, const py::function& state) {
  if (versions_of(state) != state_versions_) cache_.forget();
  const Namer name = [&](size_t position) { return name_of_parameter(owners_[position]); };
  py::list left_out;
  CommonDevice device;
  const auto begin = [&] {
    ++loads_;
    left_out = py::list();
    device = {};
    owners_.clear();
    matrix_rows_.clear();
    table_.begin();
  };
  cache_.walk(groups, source, ask, begin, [&](const auto& visit) {
    CachedUpdate& update = visit.answer;
    if (std::exchange(update.last_load, loads_) == loads_) return;  // listed twice
    const paddle::Tensor* weight = as_tensor(visit.parameter);
    if (!weight) require_tensor(visit.parameter, "Each parameter");
    owners_.push_back(visit.parameter);
    const GroupSettings& own = settings.at(visit.group + (update.matrix < 0 ? 0 : groups.size()));
    const UpdateRow* row =
        update.row(*weight, visit.gradient, rule_, own, name, owners_.size() - 1, device);
    if (row && row->is_matrix && row->size > 0) {
      matrix_rows_.resize(std::max<size_t>(matrix_rows_.size(), update.matrix + 1));
      matrix_rows_[update.matrix] = owners_.size() - 1;
    }
    add(row);
    if (row) return update.add_to(visit.prefetches, *weight, visit.gradient);
    left_out.append(
        py::make_tuple(py::handle(visit.parameter), to_python(visit.gradient), visit.group));
  });
  finish(device);
  state_versions_ = versions_of(state);
  return left_out;
}

void Updater::load_items(const py::list& items) {
  const Namer name = [&](size_t position) { return name_of_parameter(owners_[position]); };
  CommonDevice device;
  owners_.clear();
  table_.begin();
  for (const py::handle item : items) {
    const auto [parameter, weight, gradient, answer, settings] =
        item.cast<std::tuple<py::handle, py::handle, py::handle, py::object, GroupSettings>>();
    CachedUpdate update(answer);
    owners_.push_back(parameter.ptr());
    const size_t position = owners_.size() - 1;
    const UpdateRow* row =
        update.row(require_tensor(weight, "A weight"), require_tensor(gradient, "A gradient"),
                   rule_, settings, name, position, device);
    if (!row)
      throw WrongType("The tensors of " + name(position) +
                      " must be dense, contiguous and on one device.");
    add(row);
  }
  finish(device);
}

// For the last of the owners, who is dropped if there is nothing to update.
void Updater::add(const UpdateRow* row) {
  row && row->size > 0 ? table_.add(*row) : owners_.pop_back();
}

void Updater::finish(const CommonDevice& device) {
  table_.finish();
  if (const auto& overlap = table_.overlap()) {
    throw std::invalid_argument("The " + name_of_parameter(owners_[overlap->first]) +
                                " shares memory with " +
                                name_of_parameter(owners_[overlap->second]) +
                                ". To tie weights, use one parameter object in both places.");
  }
  device_ = device.value_or(kHost);
  backends_.on(device_);  // throws for a GPU in a CPU-only build
}

py::bytes Updater::loaded_matrices() const {
  std::string loaded;
  for (const auto& row : matrix_rows_) loaded.push_back(row.has_value());
  return loaded;
}

std::optional<size_t> Updater::row_of_matrix(int64_t number) const {
  return static_cast<size_t>(number) < matrix_rows_.size() ? matrix_rows_[number] : std::nullopt;
}

std::vector<Slots> Updater::slots(const Inputs& inputs) const {
  const GradientTable* measured = std::get<3>(inputs);
  const bool has_factors = measured && measured->tensor_factors();
  return has_factors ? measured->slots_of(owners_) : std::vector<Slots>{};
}

StepInputs Updater::step_inputs(const Inputs& given) const {
  const auto& [rate, clip_result, skip_flag, measured] = given;
  StepInputs inputs{{rate}, nullptr, flag_of(skip_flag, device_)};
  if (!clip_result.is_none()) {
    const paddle::Tensor& tensor = require_tensor(clip_result, "clip_result");
    if (tensor.is_gpu() != (device_ != kHost)) {
      throw std::invalid_argument(
          "Gradient clipping ran on another device than the parameters are on.");
    }
    inputs.clip_result = reinterpret_cast<const ClipResult*>(doubles_of(tensor));
  }
  if (measured) inputs.tensor_factors = measured->tensor_factors();
  return inputs;
}

void Updater::run(const Inputs& given) {
  if (table_.plan().rows.empty()) return;
  const StepInputs inputs = step_inputs(given);
  if (inputs.tensor_factors) table_.set_slots(slots(given));
  backends_.on(device_).update(table_, rule_, inputs);
}

}  // namespace paddle_moe
