// The native half of an optimizer: from a step's parameters to one update pass.
#pragma once

#include "paddle/backends.h"
#include "paddle/eager/cached_update.h"
#include "paddle/eager/gradient_table.h"

namespace paddle_moe {

class Updater {
 public:
  explicit Updater(UpdateRule rule) : rule_(rule) {}

  // `ask(parameter, group)` gives its UpdateOptions (see cached_update.h), or None. It is
  // asked again when the parameter or one of the `state` dicts changes. What cannot be updated as
  // it lies is left out and returned, as (parameter, gradient, group).
  py::list load(const py::list& groups, Source source, const py::function& ask,
                const std::vector<GroupSettings>& settings, const py::function& state);
  // Items are (parameter, weight, gradient, options, settings), with dense, contiguous tensors.
  void load_items(const py::list& items);
  // `verdict` is a clip's or None, and `skip_flag` a tensor, a bool or None. `measured` is the
  // table that the verdict is from, or null.
  void run(double rate, py::handle verdict, py::handle skip_flag, const GradientTable* measured);
  void forget() { cache_.forget(); }

 private:
  void add(const UpdateRow* row);
  void finish(const CommonDevice& device);

  UpdateRule rule_;
  ParameterCache<CachedUpdate, 32> cache_;
  UpdateTable table_;
  Backends backends_;
  std::vector<PyObject*> owners_;  // of the rows
  std::vector<uint64_t> state_versions_;
  uint64_t loads_ = 0;
  int device_ = kHost;
};

}  // namespace paddle_moe
