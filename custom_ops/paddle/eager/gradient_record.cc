#include "paddle/eager/gradient_record.h"

namespace paddle_moe {

GradientRecord::GradientRecord(std::shared_ptr<ParameterList> parameters,
                               std::vector<size_t> positions)
    : parameters_(std::move(parameters)),
      positions_(std::move(positions)),
      seen_(positions_.size()) {}

const phi::DenseTensor* GradientRecord::dense(size_t index, Part part) {
  const paddle::Tensor* tensor = parameters_->tensor(positions_.at(index), part);
  const phi::DenseTensor* found = tensor ? as_dense(*tensor) : nullptr;
  return found && storage_of(*found) ? found : nullptr;
}

void GradientRecord::remember() {
  for (size_t index = 0; index < positions_.size(); ++index) {
    seen_[index] = {};
    if (const phi::DenseTensor* gradient = dense(index, Part::kGradient)) {
      paddle::Tensor same = *parameters_->tensor(positions_[index], Part::kGradient);
      seen_[index] = {storage_of(*gradient), same.current_inplace_version()};
    }
  }
}

int GradientRecord::state(size_t index) {
  const phi::DenseTensor* gradient = dense(index, Part::kGradient);
  return gradient ? 1 + is_same_object(seen_[index].storage, storage_of(*gradient)) : 0;
}

py::bytes GradientRecord::states() {
  std::string all(positions_.size(), 0);
  for (size_t index = 0; index < positions_.size(); ++index) all[index] = state(index);
  return all;
}

py::object GradientRecord::squares(Part part, int device) {
  const Namer name = [](size_t) { return "A weight or a gradient"; };
  const auto count = static_cast<int32_t>(positions_.size());
  Workspace& workspace = workspaces_[static_cast<int>(part)];
  workspace.begin();
  for (int32_t index = 0; index < count; ++index) {
    const phi::DenseTensor* tensor = dense(index, part);
    if (tensor && device_of(storage_of(*tensor)->place(), name, 0) == device)
      workspace.add(*tensor, {index, index, false}, name);
  }
  workspace.finish(count, Access::kReadEach, device, name);
  return to_python(workspace.measure({Order::kL2, false}));
}

std::vector<size_t> GradientRecord::scale(const std::string& selected, py::handle factors) {
  const Elements all = flat_elements_of(factors, "The factors");
  if (all.dtype != DType::kFloat64 || static_cast<size_t>(all.size) != selected.size())
    throw std::invalid_argument("There must be one float64 factor for each gradient.");
  std::vector<size_t> others;
  scaling_.begin();
  for (size_t index = 0; index < selected.size(); ++index) {
    const phi::DenseTensor* gradient = selected[index] ? dense(index, Part::kGradient) : nullptr;
    if (!gradient) continue;
    const std::optional<Elements> own = plain_elements_of(*gradient);
    if (!own || own->device != all.device) {
      others.push_back(index);
      continue;
    }
    const double* factor = reinterpret_cast<const double*>(all.data) + index;
    scaling_.add({own->data, own->data, own->size, 1, factor, own->dtype, own->dtype});
  }
  scaling_.run(all.device);
  return others;
}

}  // namespace paddle_moe
