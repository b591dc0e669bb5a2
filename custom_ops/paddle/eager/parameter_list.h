// The parameters that a reducer's plan was made for. Each has a position: its place in the list.
#pragma once

#include "paddle/eager/parameter_cache.h"

namespace paddle_moe {

enum class Part : int { kGradient, kWeight };

// It keeps no parameter alive. One that has died has neither a weight nor a gradient.
class ParameterList {
 public:
  // Items are parameters, or (name, parameter) pairs.
  explicit ParameterList(const py::list& items);

  // The positions whose attributes have changed since the last call. Nothing if these are other
  // parameters, or one has another shape, dtype, device or stop_gradient.
  std::optional<std::vector<size_t>> changes(const py::list& items);

  // A byte a position: 0 without a gradient, 1 if a Route can take it on that device, and else 2.
  // From then on, backward adds to those gradients, even if they had been cleared.
  py::bytes gradient_states(int device);

  py::object parameter(size_t position) const;       // or None
  py::list selected(const std::string& mask) const;  // the living ones whose byte is not 0
  const paddle::Tensor* tensor(size_t position, Part part);
  bool has_two_gradients(size_t position);  // its own beside main_grad
  size_t size() const { return positions_.size(); }

 private:
  struct Form {
    phi::DDim dims;
    phi::DataType dtype;
    int device;
    bool is_frozen, has_storage;

    static Form of(PyObject* parameter);
    bool operator==(const Form& other) const;
  };

  struct Entry {
    AttributeSnapshot attributes;
    Form form;
    bool has_changed = false;
    PrefetchList<20> prefetches;  // all that a look at it reads
  };

  Entry* living(size_t position);

  std::vector<Entry> positions_;
  size_t last_visited_ = 0;
};

}  // namespace paddle_moe
