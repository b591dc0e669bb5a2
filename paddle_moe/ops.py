"""The operators, each over a list of tensors at once.

Tensors may be float16, bfloat16, float32 or float64, mixed, of any shape and strides, all on one
device. None of these records a gradient, and none waits for a GPU.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from paddle import Tensor

from paddle_moe import _checks, _extension, _paddle, _threads

if TYPE_CHECKING:
    from paddle_moe import _C
else:
    _C = _extension.load()

__all__ = [
    "clip_by_global_norm_",
    "get_num_threads",
    "get_vector_path",
    "scale_",
    "set_num_threads",
    "set_vector_path",
    "squared_l2_norm",
    "vector_paths",
]

# For the rest of the package.
Gradients = _C.Gradients
Order = _C.Order
Source = _C.Source
CUDA_ARCHS = _C.cuda_archs


def squared_l2_norm(tensors: Iterable[Tensor], per_tensor: bool = False) -> Tensor:
    """The sum of squares as a 0-d float64 tensor, or with `per_tensor` one for each tensor.

    A tensor that is listed twice counts once in the total.

    >>> squared_l2_norm([paddle.to_tensor([3.0]), paddle.to_tensor([4.0])]).item()
    25.0
    """
    return _C.norm_power(_listed(tensors), Order.L2, bool(per_tensor), _paddle.current_device())


def scale_(tensors: Iterable[Tensor], factor: float | Tensor) -> None:
    """Multiplies every tensor in place, once, by a number or by a tensor of one element."""
    if not isinstance(factor, Tensor):
        factor = _checks.real("factor", factor)
    _C.scale(_listed(tensors), factor)


def clip_by_global_norm_(tensors: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the tensors in place to a joint L2 norm of `max_norm` at most.

    Returns the norm that they had, as a 0-d float64 tensor. If that is within the limit, or is not
    finite, no bit of them changes.

    >>> x = paddle.to_tensor([3.0, 4.0])
    >>> clip_by_global_norm_([x], 2.5).item(), x.tolist()
    (5.0, [1.5, 2.0])
    """
    max_norm = _checks.limit("max_norm", max_norm)
    return _C.clip_by_global_norm(_listed(tensors), max_norm, _paddle.current_device())


def _listed(tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    return _checks.sequence("tensors", tensors, of="tensors")


def set_num_threads(n: int) -> None:
    """Sets how many threads the CPU kernels use. Results do not depend on it."""
    _C.set_num_threads(_threads.checked("The number of threads", n))


def get_num_threads() -> int:
    """By default `PADDLE_MOE_NUM_THREADS`, or else this rank's share of the usable cores."""
    return _C.get_num_threads()


def vector_paths() -> list[str]:
    """The CPU loops that this processor can run, fastest first. All give the same bits."""
    return _C.vector_paths()


def get_vector_path() -> str:
    """The CPU loops in use: "avx512", "avx2" or "portable"."""
    return _C.get_vector_path()


def set_vector_path(name: str) -> None:
    """Forces one of `vector_paths()`."""
    _checks.instance("The vector path", name, str, "a string")
    _C.set_vector_path(name)


_C.set_num_threads(_threads.default_count())
