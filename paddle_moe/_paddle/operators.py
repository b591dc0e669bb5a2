"""Operators that only some versions of Paddle have, or have on some devices."""

import inspect

import paddle
from paddle import Tensor
from paddle.incubate.nn import functional as incubating
from paddle.nn import functional

from paddle_moe._paddle.runtime import HOST
from paddle_moe._paddle.tensors import device_of

_SORTS_STABLY = "stable" in inspect.signature(paddle.argsort).parameters
_ATTENTION = functional.scaled_dot_product_attention
# Before, it lacked either grouped heads or a way to run on the CPU and in float32.
HAS_ATTENTION = "enable_gqa" in inspect.signature(_ATTENTION).parameters
_SWIGLU = getattr(functional, "swiglu", None) or getattr(incubating, "swiglu", None)
_is_traced = getattr(paddle.base.dygraph.base, "in_sot_simulation_mode", lambda: False)


def smallest(scores: Tensor, count: int) -> Tensor:
    """Where each row's smallest are, in order. Of equal ones the first wins, and NaN comes last."""
    if _SORTS_STABLY:
        return paddle.argsort(scores, 1, stable=True)[:, :count].contiguous()
    left, found = paddle.nan_to_num(scores, 1e30, 1e30), []
    columns, taken = paddle.arange(scores.shape[1]), paddle.full_like(scores, float("inf"))
    for _ in range(count):
        found.append(left.argmin(1, keepdim=True))
        left = paddle.where(columns == found[-1], taken, left)
    return paddle.concat(found, axis=1)


def swiglu(gate_and_up: Tensor) -> Tensor | None:
    """None under `to_static`, where it refuses a width that the tracer has left open."""
    return None if _SWIGLU is None or _is_traced() else _SWIGLU(gate_and_up)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor | None:
    """None where Paddle has no kernel for it, as on the CPU."""
    fits = device_of(x) != HOST and x.dtype == weight.dtype != paddle.float64
    if not fits or not hasattr(functional, "rms_norm"):
        return None
    return functional.rms_norm(x, weight.shape, weight, epsilon)[0]
