#include "paddle/eager/pieces.h"

namespace paddle_moe {
namespace {

void require_same_kind(const Elements& one, DType other, int device) {
  if ((one.dtype == DType::kFloat64) != (other == DType::kFloat64) || one.device != device)
    throw std::invalid_argument("The arrays of a piece differ in device or in precision.");
}

void require_flags_inside(const Piece& piece, const Elements& buffer) {
  const bool is_inside = piece.first_flag + piece.flag_count <= buffer.size;
  if (piece.flag_count > 0 && (!is_inside || size_of(buffer.dtype) < 4))
    throw std::invalid_argument("The flags of a piece must lie in a buffer of float32 or float64.");
}

}  // namespace

Pieces::Pieces(const std::vector<Entry>& entries, const std::vector<double>& scales,
               const std::vector<Flags>& flags) {
  for (const Entry& own : entries) {
    const auto [flag, count] = flags.empty() ? Flags{} : flags.at(listed_.size());
    const Piece piece{own[1], {own[3], own[4], own[5]}, {own[6], own[7], own[8]}, flag, count};
    for (const Lines& lines : {piece.source, piece.target}) {
      if (own[1] < 0 || own[2] <= 0 || lines.width <= 0 || lines.pitch < lines.width ||
          lines.at(piece.first) < 0 || piece.first_flag < 0 || piece.flag_count < 0)
        throw std::invalid_argument("A piece is empty, or starts before its array.");
    }
    listed_.push_back({own[0], own[2], piece, scales.empty() ? 1 : scales.at(listed_.size())});
  }
}

void Pieces::add(UpdateRow row, const Listed& listed, int64_t source_size, int64_t target_size) {
  const int64_t last = listed.piece.first + listed.count - 1;
  if (listed.piece.source.at(last) >= source_size || listed.piece.target.at(last) >= target_size)
    throw std::invalid_argument("A piece reaches past the end of its array.");
  row.size = listed.count;
  row.is_matrix = false;
  table_.add(row);
  pieces_.push_back(listed.piece);
}

void Pieces::run(UpdateRule rule, const StepInputs& inputs, int device) {
  table_.finish();
  table_.set_pieces(pieces_);
  table_.set_slots(slots_);
  if (!pieces_.empty()) backends_.on(device).update(table_, rule, inputs);
}

template <class MakeRow>
void Pieces::with_parameters(const Updater& updater, UpdateRule rule, const Elements& buffer,
                             const Updater::Inputs& inputs, MakeRow make_row) {
  table_.begin(), pieces_.clear(), slots_.clear();
  const bool from_buffer = rule == UpdateRule::kMove;
  const std::vector<Slots> of_rows = from_buffer ? std::vector<Slots>{} : updater.slots(inputs);
  for (const Listed& listed : listed_) {
    const std::optional<size_t> index = updater.row_of_matrix(listed.number);
    if (!index) continue;
    const UpdateRow& whole = updater.row(*index);
    require_same_kind(buffer, whole.weight_type, updater.device());
    require_flags_inside(listed.piece, buffer);
    add(make_row(whole, listed.scale), listed, from_buffer ? buffer.size : whole.size,
        from_buffer ? whole.size : buffer.size);
    // A piece lies within one expert.
    if (!of_rows.empty())
      slots_.push_back({of_rows[*index].at(listed.piece.source.at(listed.piece.first))});
  }
  if (pieces_.empty()) return;
  StepInputs own = updater.step_inputs(inputs);
  if (slots_.empty()) own.tensor_factors = nullptr;
  run(rule, own, buffer.device);
}

void Pieces::advance(const Updater& updater, py::handle target, const Updater::Inputs& inputs) {
  const Elements to = flat_elements_of(target, "The target");
  with_parameters(updater, UpdateRule::kMomentum, to, inputs, [&](UpdateRow row, double) {
    row.weight = to.data, row.weight_type = to.dtype;
    row.master = nullptr, row.follows_weight = row.has_remainder = false;
    return row;
  });
}

void Pieces::move(const Updater& updater, py::handle source, const Updater::Inputs& inputs) {
  const Elements from = flat_elements_of(source, "The source");
  with_parameters(updater, UpdateRule::kMove, from, inputs, [&](UpdateRow row, double scale) {
    row.gradient = from.data, row.gradient_type = from.dtype;
    row.states[0] = row.powers[0] = nullptr, row.state_type = DType::kFloat32;
    row.settings.update_scale *= scale;
    return row;
  });
}

void Pieces::copy(py::handle source, py::handle target, double shift) {
  between_buffers(source, target, false, shift);
}

void Pieces::normalise(py::handle source, py::handle target) {
  between_buffers(source, target, true, 0);
}

void Pieces::between_buffers(py::handle source, py::handle target, bool normalises, double shift) {
  const Elements from = flat_elements_of(source, "The source");
  const Elements to = flat_elements_of(target, "The target");
  require_same_kind(from, to.dtype, to.device);
  table_.begin(), pieces_.clear(), slots_.clear(), measuring_.begin();
  UpdateRow row{to.data, nullptr, from.data};
  row.weight_type = to.dtype, row.gradient_type = from.dtype, row.state_type = DType::kFloat32;
  row.settings.shift = shift;
  for (const Listed& listed : listed_) {
    require_flags_inside(listed.piece, from);
    add(row, listed, from.size, to.size);
    if (!normalises) continue;
    const Lines& lines = listed.piece.source;
    if (lines.left_in_line(listed.piece.first) < listed.count)
      throw std::invalid_argument("A piece that is to be normalised must be one line.");
    const auto index = static_cast<int32_t>(slots_.size());
    measuring_.add(from.data + lines.at(listed.piece.first) * size_of(from.dtype), listed.count,
                   from.dtype, {index, index});
    slots_.push_back({index});
  }
  if (slots_.empty()) return run(UpdateRule::kNormalise, {}, to.device);
  const auto count = static_cast<int32_t>(slots_.size());
  const paddle::Tensor squares = new_float64({count}, to.device);
  measuring_.finish(count, false);
  backends_.on(to.device).measure(measuring_, {Order::kL2, false}, doubles_of(squares));
  run(UpdateRule::kNormalise, {{}, nullptr, {}, doubles_of(squares)}, to.device);
}

}  // namespace paddle_moe
