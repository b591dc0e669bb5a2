"""Provides the fused operators, each over a list of tensors at once.

Tensors may be float16, bfloat16, float32 or float64, mixed, of any shape and strides, all on one
device. They may be DistTensors of one mesh, or values of a static (PIR) program. None of these
records a gradient, and none waits for a GPU.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import _checks, _extension, _threads
from paddle_moe._paddle.operators import is_under_to_static
from paddle_moe._paddle.runtime import current_device, is_static_value, run_custom_op
from paddle_moe._paddle.tensors import local_shard, uninitialised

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
Download = _C.Download
GradientRecord = _C.GradientRecord
GradientTable = _C.GradientTable
Order = _C.Order
ParameterList = _C.ParameterList
Part = _C.Part
Pieces = _C.Pieces
Route = _C.Route
RuleKind = _C.RuleKind
Source = _C.Source
UpdateRule = _C.UpdateRule
Updater = _C.Updater
joined = _C.joined
remainder_of = _C.remainder_of
swiglu_row = _C.swiglu_row
CUDA_ARCHS = _C.cuda_archs
NVCC_WARNING = _C.nvcc_warning


def squared_l2_norm(
    tensors: Iterable[Tensor], per_tensor: bool = False, *, exact: bool = False
) -> Tensor:
    """Adds up the squares of the tensors' elements, in float64.

    Args:
        tensors: One tensor or several. One that is listed twice counts once in the total.
        per_tensor: Whether to return one sum for each tensor.
        exact: Whether each sum is exactly `math.fsum` of the squares. float64 tensors then raise.

    Returns:
        A 0-d float64 tensor, or with `per_tensor` a vector.

    Raises:
        NotImplementedError: `exact` is set for DistTensors, or in a static program.

    Examples:
        >>> squared_l2_norm([paddle.to_tensor([3.0]), paddle.to_tensor([4.0])]).item()
        25.0
    """
    listed, per_tensor = _listed(tensors), _checks.flag("per_tensor", per_tensor)
    exact = _checks.flag("exact", exact)
    if _in_program(listed) or _C.any_distributed(listed):
        if exact:
            raise NotImplementedError(
                "squared_l2_norm is not exact for DistTensors or in a static program. Leave out "
                "exact. For DistTensors, the clip's exact=True works."
            )
        return norm_power_in_program(listed, Order.L2, per_tensor)
    return _C.norm_power(listed, Order.L2, per_tensor, current_device(), exact)


def scale_(tensors: Iterable[Tensor], factor: float | Tensor) -> None:
    """Multiplies tensors in place.

    Args:
        tensors: One tensor or several. One that is listed twice is scaled once.
        factor: A number, or a tensor of one element.

    Raises:
        TypeError: A tensor is not of a floating-point type.
    """
    listed = _listed(tensors)
    if not isinstance(factor, Tensor) and not is_static_value(factor):
        factor = _checks.real("factor", factor)
    if _in_program(listed):
        known = isinstance(factor, float)
        scale_in_program(listed, paddle.full([], factor, "float64") if known else factor)
        return
    if _C.any_distributed(listed):
        listed = [shard for shard in map(local_shard, listed) if shard is not None]
    if isinstance(factor, Tensor) and factor.is_dist():
        factor = _replicated(factor)
    _C.scale(listed, factor)


def clip_by_global_norm_(tensors: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the tensors in place to a joint L2 norm of `max_norm` at most.

    Args:
        tensors: One tensor or several.
        max_norm: The max norm. The tensors stay unchanged if their norm is within it, or is not
            finite.

    Returns:
        The norm before clipping, as a 0-d float64 tensor.

    Raises:
        ValueError: `max_norm` is negative or NaN.

    Examples:
        >>> x = paddle.to_tensor([3.0, 4.0])
        >>> clip_by_global_norm_([x], 2.5).item(), x.tolist()
        (5.0, [1.5, 2.0])
    """
    max_norm = _checks.limit("max_norm", max_norm)
    listed = _listed(tensors)
    if _in_program(listed):
        name = "paddle_moe_clip_by_global_norm"
        return run_custom_op(name, _distinct(listed), _bits(max_norm))[-1]
    if not _C.any_distributed(listed):
        return _C.clip_by_global_norm(listed, max_norm, current_device())
    # The registered clip would gather the tensors. This way only their sum of squares travels.
    result = _C.clip_result(_replicated(squared_l2_norm(listed)), max_norm, Order.L2, True)
    scale_(listed, result[1])
    return result[0]


def copy_scale_add(
    source: Tensor | None, target: Tensor, factor: float = 1, adds: bool = False
) -> None:
    """target (+)= factor * source, between contiguous tensors of any types. None is zeros."""
    _C.copy_scale_add(source, target, factor, adds)


def zeros(shape: Sequence[int], dtype: Any, device: int) -> Tensor:
    """A new tensor of floats or int16, filled by our own kernel."""
    made = uninitialised(shape, dtype, device)
    if 0 not in shape:
        _C.fill_zeros(made)
    return made


def download_counts(counts: Tensor) -> NDArray[np.int64]:
    """Reads integers, and waits for the current stream alone.

    `Tensor.numpy` would also wait for NCCL's streams, and so for every reduction that overlaps.
    """
    if is_under_to_static():  # whose tracer fails on a call of the extension
        return counts.numpy()
    values = Download(counts.astype("float64")).values()
    return np.array(values, np.int64).reshape(tuple(counts.shape))


class Fingerprint:
    """Computes a checksum of a contiguous tensor's current bits. Only `int()` waits for a GPU."""

    def __init__(self, tensor: Tensor) -> None:
        self._parts = None if 0 in tensor.shape else Download(_C.fingerprint(tensor))

    def __int__(self) -> int:
        return 0 if self._parts is None else int(sum(self._parts.values())) % 2**32


# The registered ops. They go through Paddle's dispatcher, which applies their SPMD rules.


def norm_power_in_program(tensors: list[Any], order: Order, per_tensor: bool = False) -> Any:
    tensors = tensors if per_tensor else _distinct(tensors)
    if not _in_program(tensors):  # or Paddle would turn the caller's dense ones into DistTensors
        tensors = [tensor.detach() for tensor in tensors]
    return run_custom_op("paddle_moe_squared_l2_norm", tensors, per_tensor, order.value)[0]


def clip_result_in_program(
    total: Any, max_norm: float, order: Order, skip_nonfinite: bool
) -> tuple[Any, Any, Any]:
    """Returns the norm, the clip coefficient and the skip flag, from a whole model's total."""
    attributes = (_bits(max_norm), order.value, skip_nonfinite)
    [result] = run_custom_op("paddle_moe_clip_verdict", total, *attributes)
    return result[0], result[1], result[2].astype("bool")


def scale_in_program(tensors: list[Any], factor: Any) -> list[Any]:
    return run_custom_op("paddle_moe_scale", tensors, factor)


def update_in_program(
    name: str,
    parameter: Any,
    gradient: Any,
    rate: Any,
    state: Sequence[Any],
    skip_flag: Any,
    settings: Sequence[float],
) -> list[Any]:
    """An update op. `state`: master, moments, maximum, powers. `settings`: betas, eps, decay."""
    has_master, has_maximum = state[0] is not None, state[3] is not None
    used = state[:1] if name == "paddle_moe_sgd" else state
    master, *rest = (paddle.zeros([1]) if each is None else each for each in used)
    attributes = [has_maximum, *map(_bits, settings)]
    count = {"paddle_moe_sgd": 0, "paddle_moe_adam": 4, "paddle_moe_adamw": 5}[name]
    inputs = [parameter, gradient, rate, *rest, master, skip_flag]
    return run_custom_op(name, *inputs, has_master, *attributes[:count])


def swiglu_experts(rows: Tensor, weights: Tensor, chosen: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """Each row's weighted sum over its chosen experts, with gradients, in float32 on the CPU."""
    trains_experts = not (w1.stop_gradient and w2.stop_gradient)
    inputs = (rows, weights, chosen, w1, w2)
    return run_custom_op("paddle_moe_swiglu_experts", *inputs, trains_experts)[0]


def permute_rows(rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
    """Gives `rows[sources]`. `places` is the inverse permutation, by which backward gathers."""
    return run_custom_op("paddle_moe_permute_rows", rows, sources, places)[0]


BACKWARDS: list[Any] = []  # which the op of `with_backward` finds by their index


def with_backward(
    result: Tensor, inputs: list[Tensor], kept: list[Tensor], backward: Any
) -> Tensor:
    """Records that `result` was computed from `inputs`, in eager mode.

    `backward.first(inputs, kept, [gradient])` gives their gradients. `backward.second` also takes
    the gradients of those, or None, and gives the gradients of the inputs and of `gradient`.
    `backward` is held for good, so it must own no tensor, and be one of few. Unlike a `PyLayer`,
    this allows a second backward.
    """
    if backward not in BACKWARDS:
        BACKWARDS.append(backward)
    kept, index = [each.detach() for each in kept], BACKWARDS.index(backward)
    return run_custom_op("paddle_moe_with_backward", inputs, kept, result, index)[0]


def _bits(number: float) -> int:
    """Static programs cannot carry a float64 attribute."""
    return struct.unpack("q", struct.pack("d", number))[0]


def _in_program(tensors: list[Any]) -> bool:
    return bool(tensors) and is_static_value(tensors[0])


def _distinct(tensors: list[Any]) -> list[Any]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _replicated(scalar: Tensor) -> Tensor:
    mesh = scalar.process_mesh
    return local_shard(dist.reshard(scalar, mesh, [dist.Replicate()] * mesh.ndim))


def _listed(tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor) or is_static_value(tensors):
        return [tensors]
    return _checks.sequence("tensors", tensors, of="tensors")


def set_num_threads(n: int) -> None:
    """Sets how many threads the CPU kernels use. Results do not depend on it.

    Args:
        n: The number of threads.

    Raises:
        ValueError: `n` is out of range.
    """
    _C.set_num_threads(_threads.checked("The number of threads", n))


def get_num_threads() -> int:
    """Returns how many threads the CPU kernels use.

    The default is the environment variable `PADDLE_MOE_NUM_THREADS`, or else this rank's share of
    the cores.
    """
    return _C.get_num_threads()


def vector_paths() -> list[str]:
    """Returns the vector instruction sets that the CPU kernels can use here, fastest first.

    All of them give the same bits.
    """
    return _C.vector_paths()


def get_vector_path() -> str:
    """Returns the instruction set that the CPU kernels use: "avx512", "avx2" or "portable"."""
    return _C.get_vector_path()


def set_vector_path(name: str) -> None:
    """Makes the CPU kernels use a certain vector instruction set.

    Args:
        name: One of `vector_paths()`.

    Raises:
        ValueError: This processor lacks it.
    """
    _checks.instance("The vector path", name, str, "a string")
    _C.set_vector_path(name)


_C.set_num_threads(_threads.default_count())
