// Alone in a file: with PADDLE_WITH_CUDA, most of Paddle's headers want cuBLAS, cuDNN and NCCL.
#if defined(PADDLE_WITH_CUDA)
#include "paddle/phi/api/include/tensor.h"

namespace paddle_moe {

void* current_stream_of(const paddle::Tensor& tensor) { return tensor.stream(); }

}  // namespace paddle_moe
#endif
