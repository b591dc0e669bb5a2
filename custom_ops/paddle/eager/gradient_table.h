// The native half of a clip object: from a step's parameters to its totals and its verdict.
#pragma once

#include "paddle/eager/parameter_cache.h"
#include "paddle/workspace.h"

namespace paddle_moe {

class GradientTable {
 public:
  // `ask(parameter, group)` gives a Role of paddle_moe/clip/roles.py, with a bucket of -1 to leave
  // it out. Gradients that are not dense come back as (parameter, gradient, role), and nothing is
  // loaded until the call is repeated with dense `stand_ins` of the same form for them.
  py::list load(const py::list& groups, Source source, const py::function& ask,
                const std::optional<py::list>& stand_ins, int buckets, int device_if_empty);

  // The first `counted` buckets make up the norm, and the extra totals follow them.
  py::object measure(Order order, bool all_reduce_follows, int counted, py::handle overflow);
  py::object balance(py::handle totals, Order order, int slot, double start);
  py::object decide(py::handle totals, int counted, double max_norm, Order order,
                    bool skip_nonfinite, bool then_scale);

  py::list roles() const;  // all that `ask` has given, and that still hold
  size_t missing() const { return cache_.missing(); }
  int device() const { return workspace_.device(); }
  void forget() { cache_.forget(); }

 private:
  struct CachedRole {
    Role role;
    py::object source;

    explicit CachedRole(const py::object& answer);
    bool is_stale(PyObject*) const { return false; }
  };

  ParameterCache<CachedRole, 12> cache_;
  Workspace workspace_;
  std::vector<PyObject*> owners_;
};

}  // namespace paddle_moe
