#include "paddle/eager/parameter_list.h"

namespace paddle_moe {
namespace {

PyObject* without_name(PyObject* item) {
  const bool is_named = PyTuple_Check(item) && PyTuple_GET_SIZE(item) == 2;
  return is_named ? PyTuple_GET_ITEM(item, 1) : item;
}

}  // namespace

ParameterList::Form ParameterList::Form::of(PyObject* parameter) {
  const phi::DenseTensor* dense = as_dense(*as_tensor(parameter));
  Form form{{}, {}, kHost, stops_gradient(parameter), dense && storage_of(*dense)};
  if (dense) form.dims = dense->meta().dims, form.dtype = dense->meta().dtype;
  if (form.has_storage) form.device = device_of(*as_tensor(parameter));
  return form;
}

bool ParameterList::Form::operator==(const Form& other) const {
  return dims == other.dims && dtype == other.dtype && device == other.device &&
         is_frozen == other.is_frozen && has_storage == other.has_storage;
}

ParameterList::ParameterList(const py::list& items) {
  for (const py::handle item : items) {
    PyObject* parameter = without_name(item.ptr());
    require_tensor(parameter, "Each parameter");
    slots_.push_back({AttributeSnapshot(parameter), Form::of(parameter)});
    slots_.back().attributes.refresh();
  }
}

ParameterList::Slot* ParameterList::living(size_t slot) {
  constexpr size_t kAhead = 4;
  const size_t next = slot >= std::exchange(last_visited_, slot) ? slot + kAhead : slot - kAhead;
  if (next < slots_.size()) slots_[next].prefetches.prefetch();
  Slot& own = slots_.at(slot);
  if (own.attributes.is_dead()) return nullptr;
  own.has_changed |= own.attributes.refresh();
  return &own;
}

std::optional<std::vector<size_t>> ParameterList::changes(const py::list& items) {
  if (items.size() != slots_.size()) return std::nullopt;
  std::vector<size_t> changed;
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    PyObject* parameter = without_name(PyList_GET_ITEM(items.ptr(), slot));
    const Slot* own = slots_[slot].attributes.parameter() == parameter ? living(slot) : nullptr;
    if (!own || !(own->form == Form::of(parameter))) return std::nullopt;
    if (own->has_changed) changed.push_back(slot);
  }
  for (const size_t slot : changed) slots_[slot].has_changed = false;
  return changed;
}

py::bytes ParameterList::gradient_states(int device) {
  std::string states(slots_.size(), 0);
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    const paddle::Tensor* gradient = tensor(slot, Part::kGradient);
    if (!gradient) continue;
    const phi::DenseTensor* dense = as_dense(*gradient);
    PyObject* parameter = slots_[slot].attributes.parameter();
    auto& prefetches = slots_[slot].prefetches;
    prefetches.clear();
    prefetches.add(slots_[slot].attributes.reference());
    prefetches.add(parameter);
    prefetches.add(attributes_slot(parameter));
    prefetches.add(attributes_of(parameter));
    prefetches.add(as_tensor(parameter)->get_autograd_meta());
    prefetches.add(gradient);
    if (const phi::DenseTensor* weight = as_dense(*as_tensor(parameter)))
      prefetches.add_whole(*weight);
    if (dense) prefetches.add_whole(*dense);
    const auto elements = dense ? plain_elements_of(*dense) : std::nullopt;
    const int64_t size = common::product(slots_[slot].form.dims);
    const bool fits = elements && elements->size == size && elements->device == device;
    states[slot] = fits || (dense && size == 0) ? 1 : 2;
  }
  return states;
}

py::object ParameterList::parameter(size_t slot) const {
  const AttributeSnapshot& attributes = slots_.at(slot).attributes;
  if (attributes.is_dead()) return py::none();
  return py::reinterpret_borrow<py::object>(attributes.parameter());
}

const paddle::Tensor* ParameterList::tensor(size_t slot, Part part) {
  const Slot* own = living(slot);
  if (!own) return nullptr;
  const paddle::Tensor* weight = as_tensor(own->attributes.parameter());
  if (part == Part::kWeight) return weight;
  if (own->form.is_frozen) return nullptr;
  PyObject* main_grad = own->attributes.main_grad();
  return main_grad && main_grad != Py_None ? find_gradient(own->attributes) : gradient_of(*weight);
}

bool ParameterList::has_two_gradients(size_t slot) {
  const Slot* own = living(slot);
  PyObject* main_grad = own ? own->attributes.main_grad() : nullptr;
  return main_grad && main_grad != Py_None && gradient_of(*as_tensor(own->attributes.parameter()));
}

}  // namespace paddle_moe
