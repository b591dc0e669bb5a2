// Moves values between parameters and a flat buffer.
#pragma once

#include <array>

#include "paddle/backends.h"
#include "paddle/eager/parameter_list.h"

namespace paddle_moe {

// A table of copy_scale_add rows, with the backend that keeps its plan.
class CopyScaleAddBatch {
 public:
  void begin() { table_.begin(); }
  void add(const CopyScaleAddRow& row) { table_.add(row); }
  void run(int device);

 private:
  CopyScaleAddTable table_;
  Backends backends_;
};

// Throws unless it is dense, contiguous and not empty.
Elements flat_elements_of(py::handle tensor, const char* name);

// Every call looks up the tensors anew, so no pointer is ever stale.
class Route {
 public:
  // Position, first element, number of elements, and offset in the buffer.
  using Span = std::array<int64_t, 4>;

  Route(std::shared_ptr<ParameterList> parameters, Part part, std::vector<Span> spans);
  Route(const Route&) = delete;

  void pack(py::handle buffer);  // with zeros for a missing gradient
  // Leaves out missing gradients, and the spans whose byte in `skipped` is not 0.
  void unpack(py::handle buffer, double factor, const std::string& skipped);
  void scale(double factor, int device);
  py::object squares(py::handle buffer);  // of each span in the buffer

  // The positions with a gradient that does not lie in the buffer, and then those with none.
  std::pair<std::vector<int64_t>, std::vector<int64_t>> misplaced(py::handle buffer);

 private:
  std::optional<Elements> own_elements(const Span& span, int device);
  static char* place_in(const Elements& buffer, const Span& span);

  std::shared_ptr<ParameterList> parameters_;
  Part part_;
  std::vector<Span> spans_;
  CopyScaleAddBatch packing_, unpacking_;
  Table measuring_;
  Backends backends_;
};

}  // namespace paddle_moe
