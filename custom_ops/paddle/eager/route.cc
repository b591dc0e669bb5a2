#include "paddle/eager/route.h"

namespace paddle_moe {
namespace {

enum Field { kPosition, kBegin, kCount, kOffset };

std::optional<Elements> plain_elements_of(const paddle::Tensor& tensor) {
  const phi::DenseTensor* dense = as_dense(tensor);
  return dense ? paddle_moe::plain_elements_of(*dense) : std::nullopt;
}

}  // namespace

void CopyScaleAddBatch::run(int device) {
  table_.finish();
  if (!table_.plan().rows.empty()) backends_.on(device).copy_scale_add(table_);
}

Elements flat_elements_of(py::handle tensor, const char* name) {
  if (const auto elements = plain_elements_of(require_tensor(tensor, name))) return *elements;
  throw std::invalid_argument(std::string(name) + " must be a contiguous tensor of floats.");
}

Route::Route(std::shared_ptr<ParameterList> parameters, Part part, std::vector<Span> spans)
    : parameters_(std::move(parameters)), part_(part), spans_(std::move(spans)) {
  for (const Span& span : spans_) {
    if (span[kBegin] < 0 || span[kCount] <= 0 || span[kOffset] < 0)
      throw std::invalid_argument("A span is empty, or starts before its tensor.");
  }
}

std::optional<Elements> Route::own_elements(const Span& span, int device) {
  const paddle::Tensor* tensor = parameters_->tensor(span[kPosition], part_);
  if (!tensor) return std::nullopt;
  std::optional<Elements> own = plain_elements_of(*tensor);
  if (!own || own->device != device || own->size < span[kBegin] + span[kCount]) {
    throw std::invalid_argument((part_ == Part::kWeight ? "The value of " : "The gradient of ") +
                                name_of_parameter(parameters_->parameter(span[kPosition]).ptr()) +
                                " must be dense, contiguous, of the parameter's size and on " +
                                name_of_device(device) + ".");
  }
  own->data += span[kBegin] * size_of(own->dtype);
  return own;
}

char* Route::place_in(const Elements& buffer, const Span& span) {
  if (span[kOffset] + span[kCount] > buffer.size)
    throw std::invalid_argument("The buffer is too small.");
  return buffer.data + span[kOffset] * size_of(buffer.dtype);
}

void Route::pack(py::handle buffer) {
  const Elements flat = flat_elements_of(buffer, "The buffer");
  packing_.begin();
  for (const Span& span : spans_) {
    const Elements own = own_elements(span, flat.device).value_or(Elements{nullptr, 0, flat.dtype});
    char* target = place_in(flat, span);
    if (own.data != target)
      packing_.add({own.data, target, span[kCount], 1, nullptr, own.dtype, flat.dtype});
  }
  packing_.run(flat.device);
}

void Route::unpack(py::handle buffer, double factor, const std::string& skipped) {
  const Elements flat = flat_elements_of(buffer, "The buffer");
  unpacking_.begin();
  for (size_t index = 0; index < spans_.size(); ++index) {
    const Span& span = spans_[index];
    if (index < skipped.size() && skipped[index]) continue;
    if (const auto own = own_elements(span, flat.device)) {
      unpacking_.add(
          {place_in(flat, span), own->data, span[kCount], factor, nullptr, flat.dtype, own->dtype});
    }
  }
  unpacking_.run(flat.device);
}

void Route::scale(double factor, int device) {
  unpacking_.begin();
  for (const Span& span : spans_) {
    if (const auto own = own_elements(span, device))
      unpacking_.add({own->data, own->data, span[kCount], factor, nullptr, own->dtype, own->dtype});
  }
  unpacking_.run(device);
}

py::object Route::squares(py::handle buffer) {
  const Elements flat = flat_elements_of(buffer, "The buffer");
  const auto count = static_cast<int32_t>(spans_.size());
  measuring_.begin();
  for (int32_t index = 0; index < count; ++index)
    measuring_.add(place_in(flat, spans_[index]), spans_[index][kCount], flat.dtype,
                   {index, index});
  measuring_.finish(count, false);
  const paddle::Tensor totals = new_float64({count}, flat.device);
  if (count > 0)
    backends_.on(flat.device).measure(measuring_, {Order::kL2, false}, doubles_of(totals));
  return to_python(totals);
}

std::pair<std::vector<int64_t>, std::vector<int64_t>> Route::misplaced(py::handle buffer) {
  const Elements flat = flat_elements_of(buffer, "The buffer");
  std::vector<int64_t> loose, missing;
  for (const Span& span : spans_) {
    const paddle::Tensor* tensor = parameters_->tensor(span[kPosition], part_);
    const auto own = tensor ? plain_elements_of(*tensor) : std::nullopt;
    const bool lies_there = own && own->data == place_in(flat, span) && own->dtype == flat.dtype;
    if (!lies_there || parameters_->has_two_gradients(span[kPosition]))
      (tensor ? loose : missing).push_back(span[kPosition]);
  }
  return {loose, missing};
}

}  // namespace paddle_moe
