// Muon's passes over pieces of matrices, each of which is one update (see core/update.h).
#pragma once

#include <array>

#include "paddle/eager/route.h"
#include "paddle/eager/updater.h"

namespace paddle_moe {

// Every call looks up its tensors anew, so no pointer is ever stale.
class Pieces {
 public:
  // The number of its parameter, its first element and their count, and then the offset, width
  // and pitch of the source's lines and of the target's.
  using Entry = std::array<int64_t, 9>;
  using Flags = std::array<int64_t, 2>;  // the first and their count (see core/lines.h)

  // `scales` and `flags` have one for each entry, or are empty for ones and for no flags.
  Pieces(const std::vector<Entry>& entries, const std::vector<double>& scales,
         const std::vector<Flags>& flags);
  Pieces(const Pieces&) = delete;

  // These two pass over the parameters that the updater has not loaded.
  // Advances the momentum, and writes what is to be orthogonalised. Flags must be zeros before.
  void advance(const Updater& updater, py::handle target, const Updater::Inputs& inputs);
  // Decays the weights, and takes a multiple of the source off them.
  void move(const Updater& updater, py::handle source, const Updater::Inputs& inputs);

  void copy(py::handle source, py::handle target, double shift);
  // Divides each piece, which must be one line, by its Frobenius norm, or zeroes it if it is idle.
  void normalise(py::handle source, py::handle target);

 private:
  struct Listed {
    int64_t number, count;
    Piece piece;
    double scale;
  };

  template <class MakeRow>
  void with_parameters(const Updater& updater, UpdateRule rule, const Elements& buffer,
                       const Updater::Inputs& inputs, MakeRow make_row);
  void between_buffers(py::handle source, py::handle target, bool normalises, double shift);
  void add(UpdateRow row, const Listed& listed, int64_t source_size, int64_t target_size);
  void run(UpdateRule rule, const StepInputs& inputs, int device);

  std::vector<Listed> listed_;
  std::vector<Piece> pieces_;
  std::vector<Slots> slots_;
  UpdateTable table_;
  Table measuring_;
  Backends backends_;
};

}  // namespace paddle_moe
