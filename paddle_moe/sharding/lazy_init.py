"""Builds layers without memory, to be sharded first and filled after, so none is ever whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn

from paddle_moe import ops
from paddle_moe._paddle.tensors import forget_initializer, host_bytes, is_freed, share_values
from paddle_moe.files import tensor_files
from paddle_moe.layout.spec import spec_of

_Layer = TypeVar("_Layer", bound=nn.Layer)


def build(make: Callable[[], _Layer], dtype: str) -> _Layer:
    """Builds a model with shapes and no memory, which `shard_model` can take."""
    usual = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        with paddle.LazyGuard():
            layer = make()
    finally:
        paddle.set_default_dtype(usual)
    for parameter in layer.parameters():
        forget_initializer(parameter)
        parameter.is_unfilled = True
    return layer


def is_unfilled(parameter: Tensor) -> bool:
    return getattr(parameter, "is_unfilled", False)


@contextmanager
def filling(tensor: Tensor) -> Iterator[NDArray[Any]]:
    """Yields an array for the tensor's values, with zeros if it has padding.

    On the CPU, it is the tensor's own memory.
    """
    if is_freed(tensor):
        share_values(tensor, paddle.empty(tensor.shape, tensor.dtype))
    if (shard := spec_of(tensor).shard) is not None and shard.shape != tuple(tensor.shape):
        ops.copy_scale_add(None, tensor)
    if is_unfilled(tensor):
        del tensor.is_unfilled
    if host_bytes(tensor) is not None:
        yield tensor_files.view(tensor)
    else:
        yield (array := np.zeros(tensor.shape, tensor_files.dtype_of(tensor)))
        tensor_files.assign(tensor, array)
