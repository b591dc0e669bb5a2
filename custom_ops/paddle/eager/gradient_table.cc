#include "paddle/eager/gradient_table.h"

namespace paddle_moe {

GradientTable::CachedRole::CachedRole(const py::object& answer) : source(answer) {
  const py::tuple fields = answer;
  role = {fields[0].cast<int32_t>(), fields[1].cast<int32_t>(), fields[2].cast<bool>(),
          fields[3].cast<float>()};
}

py::list GradientTable::load(const py::list& groups, Source source, const py::function& ask,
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
  cache_.walk(groups, source, ask, begin, [&](const auto& visit) {
    const Role& role = visit.answer.role;
    if (role.bucket < 0) return;
    if (const phi::DenseTensor* dense = as_dense(visit.gradient)) {
      owners_.push_back(visit.parameter);
      workspace_.add(*dense, role, name);
      visit.prefetches.add_whole(*dense);
    } else if (!stand_ins) {
      not_dense.append(py::make_tuple(py::handle(visit.parameter), to_python(visit.gradient),
                                      visit.answer.source));
    }
  });
  if (!not_dense.empty()) return not_dense;
  for (const py::handle item : stand_ins.value_or(py::list())) {
    const auto [parameter, gradient, role] =
        item.cast<std::tuple<py::handle, py::handle, py::object>>();
    owners_.push_back(parameter.ptr());
    const paddle::Tensor& tensor = require_tensor(gradient, "A gradient");
    workspace_.add(require_dense(tensor, name, owners_.size() - 1), CachedRole(role).role, name);
  }
  workspace_.finish(buckets, Access::kWrite, device_if_empty, name);
  return not_dense;
}

py::object GradientTable::measure(Order order, bool all_reduce_follows, int counted,
                                  py::handle overflow) {
  return to_python(workspace_.measure(
      {order, all_reduce_follows, flag_of(overflow, device()), counted + kOverflow}));
}

py::object GradientTable::balance(py::handle totals, Order order, int slot, double start) {
  return to_python(workspace_.balance(require_tensor(totals, "totals"), order, slot, start));
}

py::object GradientTable::decide(py::handle totals, int counted, double max_norm, Order order,
                                 bool skip_nonfinite, bool then_scale) {
  return to_python(workspace_.decide({doubles_of(require_tensor(totals, "totals")), counted, true},
                                     {max_norm, order, skip_nonfinite}, then_scale));
}

py::list GradientTable::roles() const {
  py::list all;
  cache_.for_each_answer([&](const CachedRole& cached) { all.append(cached.source); });
  return all;
}

}  // namespace paddle_moe
