"""Wraps the operators that only some versions of Paddle have, or have only on some devices."""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial

import paddle
from paddle import Tensor
from paddle.incubate.nn import functional as incubating
from paddle.nn import functional

from paddle_moe._paddle.runtime import HOST
from paddle_moe._paddle.tensors import HALF_TYPES, device_of, dtype_name, zeros

_SORTS_STABLY = "stable" in inspect.signature(paddle.argsort).parameters
_SWIGLU = getattr(functional, "swiglu", None) or getattr(incubating, "swiglu", None)
_is_traced = getattr(paddle.base.dygraph.base, "in_sot_simulation_mode", lambda: False)
_VERSION = tuple(int(each) for each in paddle.version.full_version.split(".")[:3] if each.isdigit())
# Up to 3.3.1, the backward of more rows launches on sm_100 and sm_120 only for a multiple of this.
_RMS_NORM_ROWS = 256 if _VERSION <= (3, 3, 1) else 1


def is_under_to_static() -> bool:
    """Whether this call is being traced. What `to_static` cannot trace, it runs eagerly."""
    return _is_traced() or not paddle.in_dynamic_mode()


def along_rows(operator: Callable[..., Tensor], rows: Tensor) -> Tensor:
    """Calls `operator(rows, 1)`. A GPU gives a lone row to thrust, which allocates and waits."""
    return operator(rows, 1) if rows.shape[0] != 1 else operator(rows.tile([2, 1]), 1)[:1]


def smallest(scores: Tensor, count: int) -> Tensor:
    """The indices of each row's smallest, in order. Of equal ones the first wins; NaN is last."""
    if _SORTS_STABLY:
        return along_rows(partial(paddle.argsort, stable=True), scores)[:, :count].contiguous()
    left, found = paddle.nan_to_num(scores, 1e30, 1e30), []
    columns, taken = paddle.arange(scores.shape[1]), paddle.full_like(scores, float("inf"))
    for _ in range(count):
        found.append(left.argmin(1, keepdim=True))
        left = paddle.where(columns == found[-1], taken, left)
    return paddle.concat(found, axis=1)


def swiglu(gate_and_up: Tensor) -> Tensor | None:
    """Paddle's fused SwiGLU. None under `to_static`, where it raises for a dynamic width."""
    return None if _SWIGLU is None or _is_traced() else _SWIGLU(gate_and_up)


def flashmask(query: Tensor, key: Tensor, value: Tensor, ends: Tensor, rate: float) -> Tensor:
    """Causal flash attention, with each key hidden from its row in the int32 `ends` on."""
    rows = ends.unsqueeze([1, 3])
    return functional.flashmask_attention(query, key, value, rows, dropout=rate, causal=True)


def has_flashmask(query: Tensor, drops: bool) -> bool:
    """Whether Paddle has a flash attention kernel for such queries, with or without dropout."""
    if query.dtype not in HALF_TYPES:
        return False
    return _has_flashmask(device_of(query), dtype_name(query), query.shape[-1], drops)


@cache
def _has_flashmask(device: int, dtype: str, head_dim: int, drops: bool) -> bool:
    """It depends on the build, the GPU's age and a flag, and Paddle has no way to ask."""
    state, heads = paddle.get_rng_state(), zeros([1, 8, 1, head_dim], paddle.float32, device)
    heads, rows = heads.astype(dtype), paddle.full([1, 1, 8, 1], 8, "int32")
    try:
        functional.flashmask_attention(heads, heads, heads, rows, dropout=drops / 2, causal=True)
    except (AttributeError, AssertionError, OSError, RuntimeError, ValueError):
        return False
    finally:
        paddle.set_rng_state(state)  # or a recomputed forward would draw other numbers
    return True


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor | None:
    """Paddle's fused RMS norm. None where it has no kernel, as on the CPU."""
    if not hasattr(functional, "rms_norm") or not x.dtype == weight.dtype != paddle.float64:
        return None
    if device_of(x) == HOST and not _has_kernel_on_host("rms_norm"):
        return None

    def normed(rows: Tensor) -> Tensor:
        result = functional.rms_norm(rows, weight.shape, weight, epsilon)
        return result[0] if isinstance(result, tuple | list) else result  # a pair up to 3.3.1

    count = math.prod(x.shape[:-1])
    rest = count % _RMS_NORM_ROWS
    if rest in (0, count) or weight.stop_gradient or not paddle.is_grad_enabled():
        return normed(x)
    parts = paddle.split(x.reshape([count, -1]), [count - rest, rest])
    return paddle.concat([normed(each) for each in parts]).reshape(x.shape)


@cache
def _has_kernel_on_host(operator: str) -> bool:
    kernels = paddle.base.core._get_all_register_op_kernels("phi").get(operator, ())
    return any("Place(cpu)" in each for each in kernels)
