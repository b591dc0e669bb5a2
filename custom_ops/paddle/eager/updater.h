// The native half of an optimizer: from a step's parameters to one update pass.
#pragma once

#include "paddle/backends.h"
#include "paddle/eager/cached_update.h"
#include "paddle/eager/gradient_table.h"

namespace paddle_moe {

class Updater {
 public:
  // The rate, the ClipResult or None, a skip flag as a tensor, a bool or None, and the table
  // that the clip result is from, or null.
  using Inputs = std::tuple<double, py::object, py::object, const GradientTable*>;

  explicit Updater(UpdateRule rule) : rule_(rule) {}

  // `ask(parameter, group)` gives its ParamOptions (see cached_update.h), or None. It is
  // asked again when the parameter or one of the `state` dicts changes. What cannot be updated as
  // it lies is left out and returned, as (parameter, gradient, group). `settings` has one for each
  // group, and under Muon then another for the matrices of each.
  py::list load(const py::list& groups, Source source, const py::function& ask,
                const std::vector<GroupSettings>& settings, const py::function& state);
  // Items are (parameter, weight, gradient, options, settings), with dense, contiguous tensors.
  void load_items(const py::list& items);
  // Of Muon's matrices it only counts the step.
  void run(const Inputs& inputs);
  void forget() { cache_.forget(); }

  // For Muon's passes.
  py::bytes loaded_matrices() const;  // a byte for each number, up to the last that is loaded
  std::optional<size_t> row_of_matrix(int64_t number) const;
  const UpdateRow& row(size_t index) const { return table_.plan().rows[index]; }
  int device() const { return device_; }
  StepInputs step_inputs(const Inputs& inputs) const;
  std::vector<Slots> slots(const Inputs& inputs) const;  // of each row, or none without AdaGC

 private:
  void add(const UpdateRow* row);
  void finish(const CommonDevice& device);

  UpdateRule rule_;
  ParameterCache<CachedUpdate, 32> cache_;
  UpdateTable table_;
  Backends backends_;
  std::vector<PyObject*> owners_;  // of the rows
  std::vector<std::optional<size_t>> matrix_rows_;
  std::vector<uint64_t> state_versions_;
  uint64_t loads_ = 0;
  int device_ = kHost;
};

}  // namespace paddle_moe
