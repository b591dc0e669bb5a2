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
    table_.begin();
  };
  cache_.walk(groups, source, ask, begin, [&](const auto& visit) {
    CachedUpdate& update = visit.answer;
    if (std::exchange(update.last_load, loads_) == loads_) return;  // listed twice
    const paddle::Tensor* weight = as_tensor(visit.parameter);
    if (!weight) require_tensor(visit.parameter, "Each parameter");
    owners_.push_back(visit.parameter);
    const UpdateRow* row = update.row(*weight, visit.gradient, rule_, settings.at(visit.group),
                                      name, owners_.size() - 1, device);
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

void Updater::run(double rate, py::handle verdict, py::handle skip_flag,
                  const GradientTable* measured) {
  if (table_.plan().rows.empty()) return;
  StepInputs inputs{{rate}, nullptr, flag_of(skip_flag, device_)};
  if (!verdict.is_none()) {
    const paddle::Tensor& tensor = require_tensor(verdict, "verdict");
    if (tensor.is_gpu() != (device_ != kHost)) {
      throw std::invalid_argument("The clip ran on another device than the parameters are on.");
    }
    inputs.verdict = reinterpret_cast<const Verdict*>(doubles_of(tensor));
  }
  if (measured && measured->tensor_factors()) {
    inputs.tensor_factors = measured->tensor_factors();
    table_.set_slots(measured->slots_of(owners_));
  }
  backends_.on(device_).update(table_, rule_, inputs);
}

}  // namespace paddle_moe
