// The native half of a clip object: from a step's parameters to its totals and its verdict.
#pragma once

#include "paddle/roster.h"
#include "paddle/workspace.h"

namespace paddle_moe {

class Gradients {
 public:
  // `ask(parameter, group)` gives (bucket, tag, scaled), with a bucket of -1 to leave it out.
  // Gradients that are not dense come back as (parameter, gradient, role), and nothing is loaded
  // until the call is repeated with dense `stand_ins` of the same form for them.
  py::list load(const py::list& groups, Source source, const py::function& ask,
                const std::optional<py::list>& stand_ins, int buckets, int device_if_empty);
  py::object measure(Order order, bool all_reduce_follows);
  py::object clip(py::handle totals, double max_norm, Order order, bool skip_nonfinite, bool scale);

  std::vector<double> read(py::handle tensor, int count);
  std::tuple<int64_t, int32_t, bool> take_skips();  // since the last call: count, culprit, refused
  size_t missing() const { return roster_.missing(); }
  int device() const { return workspace_.device(); }
  void forget() { roster_.forget(); }

 private:
  struct Note {
    Role role;
    explicit Note(const py::object& answer);
    bool is_stale() const { return false; }
  };

  Roster<Note, 12> roster_;
  Workspace workspace_;
  std::vector<PyObject*> owners_;
  std::map<int, int64_t> skips_taken_;
};

}  // namespace paddle_moe
