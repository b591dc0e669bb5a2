// What some parameters' gradients were like after a reduction, to tell whether they still are.
#pragma once

#include "paddle/eager/route.h"
#include "paddle/workspace.h"

namespace paddle_moe {

// An index is a place in `positions`.
class GradientRecord {
 public:
  GradientRecord(std::shared_ptr<ParameterList> parameters, std::vector<size_t> positions);
  GradientRecord(const GradientRecord&) = delete;

  void remember();  // each gradient's storage and version, without keeping it alive
  // 0 without a gradient, 1 if it has another storage now, and 2 if the same.
  int state(size_t index);
  py::bytes states();
  uint32_t version(size_t index) const { return seen_.at(index).version; }

  py::object squares(Part part, int device);  // 0 for those that are not on the device

  // Those whose byte in `selected` is not 0, each by its own factor. Returns those that are
  // strided.
  std::vector<size_t> scale(const std::string& selected, py::handle factors);

 private:
  struct Seen {
    std::weak_ptr<phi::Allocation> storage;
    uint32_t version = 0;
  };

  const phi::DenseTensor* dense(size_t index, Part part);

  std::shared_ptr<ParameterList> parameters_;
  std::vector<size_t> positions_;
  std::vector<Seen> seen_;
  Workspace workspaces_[2];
  CopyScaleAddBatch scaling_;
};

}  // namespace paddle_moe
