// The parameters that a reducer's plan was made for. Each has a slot: its place in the list.
#pragma once

#include "paddle/eager/parameter_cache.h"

namespace paddle_moe {

enum class Part : int { kGradient, kWeight };

// It keeps no parameter alive. One that has died has neither a weight nor a gradient.
class ParameterList {
 public:
  // Items are parameters, or (name, parameter) pairs.
  explicit ParameterList(const py::list& items);

  // The slots whose attributes have changed since the last call. Nothing if these are other
  // parameters, or one has another shape, dtype, device or stop_gradient.
  std::optional<std::vector<size_t>> changes(const py::list& items);

  // A byte a slot: 0 without a gradient, 1 if a Route can take it on that device, and else 2.
  py::bytes gradient_states(int device);

  py::object parameter(size_t slot) const;  // or None
  const paddle::Tensor* tensor(size_t slot, Part part);
  bool has_two_gradients(size_t slot);  // its own beside main_grad
  size_t size() const { return slots_.size(); }

 private:
  struct Form {
    phi::DDim dims;
    phi::DataType dtype;
    int device;
    bool is_frozen, has_storage;

    static Form of(PyObject* parameter);
    bool operator==(const Form& other) const;
  };

  struct Slot {
    AttributeSnapshot attributes;
    Form form;
    bool has_changed = false;
    PrefetchList<20> prefetches;  // all that a look at it reads
  };

  Slot* living(size_t slot);

  std::vector<Slot> slots_;
  size_t last_visited_ = 0;
};

}  // namespace paddle_moe
