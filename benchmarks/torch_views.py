"""Lets PyTorch fill and read Paddle's tensors in place, on the CPU or on a GPU.

Of Paddle's own operators this uses only `empty`, so it also works on a GPU for which the installed
Paddle has no kernels.
"""

import ctypes
from collections.abc import Sequence
from math import prod

import paddle
import torch

TORCH_DTYPES = {
    getattr(paddle, name): getattr(torch, name)
    for name in ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8")
} | {paddle.uint8: torch.uint8, paddle.bool: torch.bool}


class _GpuBytes:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def alias(tensor: paddle.Tensor) -> torch.Tensor:
    """Returns PyTorch's view of a contiguous Paddle tensor, which must outlive the view."""
    size = prod(tensor.shape) * tensor.element_size()
    if tensor.place.is_gpu_place():
        raw = torch.as_tensor(_GpuBytes(tensor.data_ptr(), size), device="cuda")
    else:
        memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
        raw = torch.frombuffer(memory, dtype=torch.uint8)
    return raw.view(TORCH_DTYPES[tensor.dtype]).view(tensor.shape)


def synchronize() -> None:
    """Waits for both frameworks' streams, if Paddle's current device is a GPU."""
    if paddle.get_device().startswith("gpu"):
        torch.cuda.synchronize()


def normal(shape: Sequence[int], dtype: str, deviation: float = 1.0) -> paddle.Tensor:
    """Returns a tensor of normal values on Paddle's current device, drawn on PyTorch's stream."""
    tensor = paddle.empty(list(shape), dtype)
    # A kernel on Paddle's stream may still be using the memory that its allocator has handed out.
    synchronize()
    alias(tensor).normal_(0, deviation)
    return tensor


def parameter(shape: Sequence[int], dtype: str, gradient_dtype: str | None = None) -> paddle.Tensor:
    """Returns a random parameter with a random gradient, in `main_grad` if the dtypes differ."""
    values, gradient = normal(shape, dtype, 0.02), normal(shape, gradient_dtype or dtype)
    # Paddle may copy them, on its own stream.
    synchronize()
    made = paddle.base.framework.EagerParamBase.from_tensor(values)
    made.stop_gradient = False
    if gradient_dtype in (None, dtype):
        made._copy_gradient_from(gradient)
    else:
        made.main_grad = gradient
    synchronize()
    return made
