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
    positions_.push_back({AttributeSnapshot(parameter), Form::of(parameter)});
    positions_.back().attributes.refresh();
  }
}

ParameterList::Entry* ParameterList::living(size_t position) {
  constexpr size_t kAhead = 4;
  const size_t next =
      position >= std::exchange(last_visited_, position) ? position + kAhead : position - kAhead;
  if (next < positions_.size()) positions_[next].prefetches.prefetch();
  Entry& own = positions_.at(position);
  if (own.attributes.is_dead()) return nullptr;
  own.has_changed |= own.attributes.refresh();
  return &own;
}

std::optional<std::vector<size_t>> ParameterList::changes(const py::list& items) {
  if (items.size() != positions_.size()) return std::nullopt;
  std::vector<size_t> changed;
  for (size_t position = 0; position < positions_.size(); ++position) {
    PyObject* parameter = without_name(PyList_GET_ITEM(items.ptr(), position));
    const Entry* own =
        positions_[position].attributes.parameter() == parameter ? living(position) : nullptr;
    if (!own || !(own->form == Form::of(parameter))) return std::nullopt;
    if (own->has_changed) changed.push_back(position);
  }
  for (const size_t position : changed) positions_[position].has_changed = false;
  return changed;
}

py::bytes ParameterList::gradient_states(int device) {
  std::string states(positions_.size(), 0);
  for (size_t position = 0; position < positions_.size(); ++position) {
    const paddle::Tensor* gradient = tensor(position, Part::kGradient);
    if (!gradient) continue;
    const phi::DenseTensor* dense = as_dense(*gradient);
    PyObject* parameter = positions_[position].attributes.parameter();
    keep_adding_to_gradient(parameter);
    auto& prefetches = positions_[position].prefetches;
    prefetches.clear();
    prefetches.add(positions_[position].attributes.reference());
    prefetches.add(parameter);
    prefetches.add(attributes_slot(parameter));
    prefetches.add(attributes_of(parameter));
    prefetches.add(as_tensor(parameter)->get_autograd_meta());
    prefetches.add(gradient);
    if (const phi::DenseTensor* weight = as_dense(*as_tensor(parameter)))
      prefetches.add_whole(*weight);
    if (dense) prefetches.add_whole(*dense);
    const auto elements = dense ? plain_elements_of(*dense) : std::nullopt;
    const int64_t size = common::product(positions_[position].form.dims);
    const bool fits = elements && elements->size == size && elements->device == device;
    states[position] = fits || (dense && size == 0) ? 1 : 2;
  }
  return states;
}

py::object ParameterList::parameter(size_t position) const {
  const AttributeSnapshot& attributes = positions_.at(position).attributes;
  if (attributes.is_dead()) return py::none();
  return py::reinterpret_borrow<py::object>(attributes.parameter());
}

py::list ParameterList::selected(const std::string& mask) const {
  py::list found;
  for (size_t position = 0; position < mask.size(); ++position) {
    const AttributeSnapshot& attributes = positions_.at(position).attributes;
    if (mask[position] && !attributes.is_dead()) found.append(py::handle(attributes.parameter()));
  }
  return found;
}

const paddle::Tensor* ParameterList::tensor(size_t position, Part part) {
  const Entry* own = living(position);
  if (!own) return nullptr;
  const paddle::Tensor* weight = as_tensor(own->attributes.parameter());
  if (part == Part::kWeight) return weight;
  if (own->form.is_frozen) return nullptr;
  PyObject* main_grad = own->attributes.main_grad();
  return main_grad && main_grad != Py_None ? find_gradient(own->attributes) : gradient_of(*weight);
}

bool ParameterList::has_two_gradients(size_t position) {
  const Entry* own = living(position);
  PyObject* main_grad = own ? own->attributes.main_grad() : nullptr;
  return main_grad && main_grad != Py_None && gradient_of(*as_tensor(own->attributes.parameter()));
}

}  // namespace paddle_moe
