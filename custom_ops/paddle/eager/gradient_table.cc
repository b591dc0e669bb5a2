#include "paddle/eager/gradient_table.h"

#include <algorithm>

namespace paddle_moe {

GradientTable::CachedClipInfo::CachedClipInfo(const py::object& answer) : source(answer) {
  const py::tuple fields = answer;
  clip_info = {fields[0].cast<int32_t>(), fields[1].cast<int32_t>(), fields[2].cast<bool>(),
               fields[3].cast<float>()};
  std::tie(slots.first, slots.size, slots.begin, slots.last) =
      fields[4].cast<std::tuple<int64_t, int64_t, int64_t, int64_t>>();
}

void GradientTable::add(PyObject* owner, const phi::DenseTensor& gradient,
                        const CachedClipInfo& cached, const Namer& name) {
  if (cached.slots.first == kNoSlot) return workspace_.add(gradient, cached.clip_info, name);
  slots_.emplace_back(owner, cached.slots);
  workspace_.add(gradient, cached.clip_info, cached.slots, name);
}

py::list GradientTable::load(const py::list& groups, Source source, const py::function& ask,
                             const std::optional<py::list>& substitutes, int subtotals,
                             int device_if_empty) {
  const Namer name = [&](size_t position) {
    return "The gradient of " + name_of_parameter(owners_[position]);
  };
  py::list not_dense;
  const auto begin = [&] {
    workspace_.begin();
    owners_.clear();
    slots_.clear();
    not_dense = py::list();
  };
  cache_.walk(groups, source, ask, begin, [&](const auto& visit) {
    if (visit.answer.clip_info.subtotal < 0) return;
    if (const phi::DenseTensor* dense = as_dense(visit.gradient)) {
      owners_.push_back(visit.parameter);
      add(visit.parameter, *dense, visit.answer, name);
      visit.prefetches.add_whole(*dense);
    } else if (!substitutes) {
      not_dense.append(py::make_tuple(py::handle(visit.parameter), to_python(visit.gradient),
                                      visit.answer.source));
    }
  });
  if (!not_dense.empty()) return not_dense;
  for (const py::handle item : substitutes.value_or(py::list())) {
    const auto [parameter, gradient, clip_info] =
        item.cast<std::tuple<py::handle, py::handle, py::object>>();
    owners_.push_back(parameter.ptr());
    const paddle::Tensor& tensor = require_tensor(gradient, "A gradient");
    add(parameter.ptr(), require_dense(tensor, name, owners_.size() - 1), CachedClipInfo(clip_info),
        name);
  }
  workspace_.finish(subtotals, Access::kWrite, device_if_empty, name);
  return not_dense;
}

py::object GradientTable::measure(Order order, bool all_reduce_follows, int counted,
                                  py::handle overflow, bool is_exact, int64_t slots, bool flag) {
  appendix_ = {is_exact, counted, slots, flag};
  return to_python(workspace_.measure(
      {order, all_reduce_follows, flag_of(overflow, device()), counted + kOverflow}, appendix_));
}

py::object GradientTable::replica_checksum(py::handle totals, Order order, int slot, double start) {
  return to_python(
      workspace_.replica_checksum(require_tensor(totals, "totals"), order, slot, start));
}

py::object GradientTable::decide(py::handle totals, int counted, double max_norm, Order order,
                                 bool skip_nonfinite, bool then_scale,
                                 const std::vector<Rule>& rules) {
  const Totals given{doubles_of(require_tensor(totals, "totals")), counted, true};
  Decider decider{{max_norm, order, skip_nonfinite}};
  tensor_factors_ = {};
  if (rules.empty() && !appendix_.is_exact)
    return to_python(workspace_.decide(given, decider.rule, then_scale));

  const double* appended = given.values + workspace_.subtotals();
  if (appendix_.is_exact) decider.digits = appended;
  Adaptive& adaptive = decider.adaptive;
  if (appendix_.slots > 0) {
    tensor_factors_ = new_float64({appendix_.slots}, device());
    adaptive.tensors = appendix_.slots;
    adaptive.tensor_totals = appended + appendix_.digits() + 1;
    adaptive.tensor_factors = doubles_of(tensor_factors_);
  }
  for (const auto& [kind, options, object] : rules) {
    const paddle::Tensor& state = require_tensor(object, "A rule's state");
    const double own = kind == RuleKind::kZClip   ? 2
                       : kind == RuleKind::kAdaGC ? adaptive.tensors
                                                  : options[0];
    if (adaptive.count == kMaxRules || state.numel() != 1 + own || device_of(state) != device())
      throw std::invalid_argument("A rule's state does not fit it, or the gradients' device.");
    adaptive.rules[adaptive.count++] = {
        kind, {options[0], options[1], options[2]}, doubles_of(state)};
  }
  return to_python(workspace_.decide(given, decider, then_scale));
}

const double* GradientTable::tensor_factors() const {
  return tensor_factors_.defined() ? doubles_of(tensor_factors_) : nullptr;
}

std::vector<Slots> GradientTable::slots_of(const std::vector<PyObject*>& parameters) const {
  std::vector<Slots> found(parameters.size());
  auto next = slots_.begin();  // both come in the same order, so a search seldom takes long
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto is_own = [&](const auto& each) { return each.first == parameters[index]; };
    const auto own = std::find_if(next, slots_.end(), is_own);
    if (own != slots_.end()) found[index] = own->second, next = own + 1;
  }
  return found;
}

py::list GradientTable::clip_infos() const {
  py::list all;
  cache_.for_each_answer([&](const CachedClipInfo& cached) { all.append(cached.source); });
  return all;
}

}  // namespace paddle_moe
