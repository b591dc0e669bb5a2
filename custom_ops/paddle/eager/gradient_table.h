// The native half of gradient clipping: from a step's parameters to its totals and its clip result.
#pragma once

#include "paddle/eager/parameter_cache.h"
#include "paddle/workspace.h"

namespace paddle_moe {

class GradientTable {
 public:
  // `ask(parameter, group)` gives a ParamClipInfo of paddle_moe/clip/param_info.py, with a subtotal
  // of -1 to leave it out. Gradients that are not dense come back as (parameter, gradient, clip
  // info), and nothing is loaded until the call is repeated with dense `substitutes` of the same
  // form for them.
  py::list load(const py::list& groups, Source source, const py::function& ask,
                const std::optional<py::list>& substitutes, int subtotals, int device_if_empty);

  // The first `counted` subtotals make up the norm, and the extra totals follow them.
  py::object measure(Order order, bool all_reduce_follows, int counted, py::handle overflow,
                     bool is_exact, int64_t slots, bool flag);
  py::object replica_checksum(py::handle totals, Order order, int slot, double start);
  using Rule = std::tuple<RuleKind, std::array<double, 3>, py::handle>;  // with options and state
  py::object decide(py::handle totals, int counted, double max_norm, Order order,
                    bool skip_nonfinite, bool then_scale, const std::vector<Rule>& rules);

  // For an update after `decide`: null without AdaGC, and the slots of some of the same parameters.
  const double* tensor_factors() const;
  std::vector<Slots> slots_of(const std::vector<PyObject*>& parameters) const;

  py::list clip_infos() const;  // all that `ask` has given, and that still hold
  size_t missing() const { return cache_.missing(); }
  int device() const { return workspace_.device(); }
  void forget() { cache_.forget(); }

 private:
  struct CachedClipInfo {
    ParamClipInfo clip_info;
    Slots slots;
    py::object source;

    explicit CachedClipInfo(const py::object& answer);
    bool is_stale(PyObject*) const { return false; }
  };

  void add(PyObject* owner, const phi::DenseTensor& gradient, const CachedClipInfo& cached,
           const Namer& name);

  ParameterCache<CachedClipInfo, 12> cache_;
  Workspace workspace_;
  std::vector<PyObject*> owners_;
  std::vector<std::pair<PyObject*, Slots>> slots_;  // of the owners that have some
  Appendix appendix_;
  paddle::Tensor tensor_factors_;
};

}  // namespace paddle_moe
