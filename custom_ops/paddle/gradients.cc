#include "paddle/gradients.h"

namespace paddle_moe {

Gradients::Note::Note(const py::object& answer) {
  std::tie(role.bucket, role.tag, role.scaled) = answer.cast<std::tuple<int32_t, int32_t, bool>>();
}

py::list Gradients::load(const py::list& groups, Source source, const py::function& ask,
                         const std::optional<py::list>& stand_ins, int buckets,
                         int device_if_empty) {
  const Namer name = [&](size_t position) {
    return "The gradient of " + name_of_parameter(owners_[position]);
  };
  py::list not_dense;
  const auto begin = [&] {
    workspace_.begin();
    owners_.clear();
    not_dense = py::list();
  };
  roster_.walk(groups, source, ask, begin, [&](const auto& visit) {
    const Role& role = visit.note.role;
    if (role.bucket < 0) return;
    if (const phi::DenseTensor* dense = as_dense(visit.gradient)) {
      owners_.push_back(visit.parameter);
      workspace_.add(*dense, role, name);
      visit.trail.add_whole(*dense);
    } else if (!stand_ins) {
      not_dense.append(py::make_tuple(py::handle(visit.parameter), to_python(visit.gradient),
                                      py::make_tuple(role.bucket, role.tag, role.scaled)));
    }
  });
  if (!not_dense.empty()) return not_dense;
  for (const py::handle item : stand_ins.value_or(py::list())) {
    const auto [parameter, gradient, role] =
        item.cast<std::tuple<py::handle, py::handle, py::object>>();
    owners_.push_back(parameter.ptr());
    const paddle::Tensor& tensor = require_tensor(gradient, "A gradient");
    workspace_.add(require_dense(tensor, name, owners_.size() - 1), Note(role).role, name);
  }
  workspace_.finish(buckets, Access::kWrite, device_if_empty, name);
  return not_dense;
}

py::object Gradients::measure(Order order, bool all_reduce_follows) {
  return to_python(workspace_.measure(order, all_reduce_follows));
}

py::object Gradients::clip(py::handle totals, double max_norm, Order order, bool skip_nonfinite,
                           bool scale) {
  skips_taken_.try_emplace(device(), 0);
  return to_python(
      workspace_.clip(require_tensor(totals, "totals"), {max_norm, order, skip_nonfinite}, scale));
}

std::vector<double> Gradients::read(py::handle tensor, int count) {
  const paddle::Tensor& source = require_tensor(tensor, "tensor");
  std::vector<double> values(count);
  const int device = source.is_gpu() ? source.place().GetDeviceId() : kHost;
  workspace_.backend_on(device).read(doubles_of(source), count, values.data());
  return values;
}

std::tuple<int64_t, int32_t, bool> Gradients::take_skips() {
  for (auto& [device, taken] : skips_taken_) {
    const Tally tally = workspace_.backend_on(device).tally();
    if (tally.skipped == taken) continue;
    return {tally.skipped - std::exchange(taken, tally.skipped), tally.culprit, tally.refused};
  }
  return {0, kNoCulprit, false};
}

}  // namespace paddle_moe
