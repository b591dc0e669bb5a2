"""Makes an MoE layer out of a dense MLP's weights."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe._paddle.tensors import dtype_name
from paddle_moe.moe.layer import MoELayer


def start_from_dense(
    layer: MoELayer, dense: dict[str, Tensor], router: NDArray[np.float64]
) -> None:
    """Makes every expert a copy of `dense`, which is by the names in `layer.experts`."""
    layer.router.weight.set_value(paddle.to_tensor(router).astype(layer.router.weight.dtype))
    if dense["w1"].dtype != layer.router.weight.dtype:
        layer.to(dtype=dtype_name(dense["w1"]))
    for name, source in dense.items():
        stacked = getattr(layer.experts, name)
        stacked.set_value(np.repeat(source.numpy()[None], layer.num_experts, axis=0))
        stacked.stop_gradient = source.stop_gradient
