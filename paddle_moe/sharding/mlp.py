"""Shards an MLP's weights along the intermediate dimension, and merges the shards again.

Each function takes a Paddle tensor of any dtype or a NumPy array, and returns a new, contiguous one
of the same kind. `weight_layout` is "in_out", as in Paddle, or "out_in". `gate_layout` is "concat",
for `[gate | up]`, or "interleaved". With `is_moe`, the first dimension counts experts.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.tensors import from_numpy, to_numpy
from paddle_moe.layout.shard import Shard
from paddle_moe.sharding.shards import DEFAULT_GRANULARITY, fused_ranges, shard_range

Array = TypeVar("Array", Tensor, NDArray[Any])
WeightLayout = Literal["in_out", "out_in"]
GateLayout = Literal["concat", "interleaved"]


def sharded_intermediate_dim(
    intermediate_size: int,
    num_shards: int,
    shard_rank: int,
    *,
    granularity: int = DEFAULT_GRANULARITY,
) -> int:
    """Computes the width of one shard of an MLP's intermediate dimension.

    Args:
        intermediate_size: The whole width.
        shard_rank: Which shard, from 0.
        num_shards: How many shards there are.
        granularity: Each shard's width is a multiple of this.

    Returns:
        The width. Earlier ranks take the remainder.

    Raises:
        ValueError: The size is no multiple of `granularity`, or a shard would be empty.

    Examples:
        >>> [sharded_intermediate_dim(224, 3, rank) for rank in range(3)]
        [96, 64, 64]
    """
    start, stop = shard_range(intermediate_size, num_shards, shard_rank, granularity)
    return stop - start


def shard_mlp_1_param(
    param: Array,
    shard_rank: int,
    num_shards: int,
    gated: bool = False,
    is_moe: bool = False,
    *,
    granularity: int = DEFAULT_GRANULARITY,
    weight_layout: WeightLayout = "in_out",
    gate_layout: GateLayout = "concat",
) -> Array:
    """Takes one shard of an MLP's first weight or bias. Gate and up columns stay paired.

    Earlier ranks take the remainder. For DeepSpeed's convention, pass `weight_layout="out_in"` and
    `gate_layout="interleaved"`.

    Args:
        param: The whole tensor or array.
        shard_rank: Which shard, from 0.
        num_shards: How many shards there are.
        granularity: Each shard's width is a multiple of this.
        gated: Whether it holds a gate and an up projection.
        gate_layout: "concat", for `[gate | up]`, or "interleaved".
        is_moe: Whether the first dimension counts experts.
        weight_layout: "in_out", as in Paddle, or "out_in".

    Returns:
        A new tensor or array.

    Raises:
        ValueError: The shape does not fit the arguments, or a shard would be empty.

    Examples:
        >>> shard_mlp_1_param(np.array([1, 2, 3, 4]), 0, 2, gated=True, granularity=1).tolist()
        [1, 3]
    """
    array = _to_numpy("param", param)
    gated = _checks.flag("gated", gated)
    _checks.choice("gate_layout", gate_layout, ("concat", "interleaved"))
    axis = _first_axis(array, is_moe, weight_layout)
    granularity = _checks.integer("granularity", granularity)
    ranges = fused_ranges(array.shape[axis], 2 if gated else 1, num_shards, shard_rank, granularity)
    if gated and gate_layout == "interleaved":
        ranges = [(2 * ranges[0][0], 2 * ranges[0][1])]
    return _like(param, Shard.everything(array.shape).cut(axis, ranges).take(array))


def shard_mlp_2_param(
    param: Array,
    shard_rank: int,
    num_shards: int,
    is_moe: bool = False,
    *,
    granularity: int = DEFAULT_GRANULARITY,
    weight_layout: WeightLayout = "in_out",
) -> Array | None:
    """Takes one shard of an MLP's second weight or bias.

    Args:
        param: The whole tensor or array.
        shard_rank: Which shard, from 0.
        num_shards: How many shards there are.
        granularity: Each shard's width is a multiple of this.
        is_moe: Whether the first dimension counts experts.
        weight_layout: "in_out", as in Paddle, or "out_in".

    Returns:
        A new tensor or array. Rank 0 gets the whole bias, and the other ranks get None.

    Raises:
        ValueError: The shape does not fit the arguments, or a shard would be empty.
    """
    array = _to_numpy("param", param)
    axis = _second_axis(array, is_moe, weight_layout)
    if axis is None:
        count = _checks.integer("num_shards", num_shards)
        shard_range(count, count, shard_rank, 1)  # checks the rank
        return _like(param, array.copy()) if shard_rank == 0 else None
    ranges = [shard_range(array.shape[axis], num_shards, shard_rank, granularity)]
    return _like(param, Shard.everything(array.shape).cut(axis, ranges).take(array))


def merge_mlp_1_param(
    shards: Sequence[Array],
    gated: bool = False,
    is_moe: bool = False,
    *,
    weight_layout: WeightLayout = "in_out",
    gate_layout: GateLayout = "concat",
) -> Array:
    """Merges the shards that `shard_mlp_1_param` has made.

    Args:
        shards: Every rank's shard, in order.
        gated: Whether it holds a gate and an up projection.
        gate_layout: "concat", for `[gate | up]`, or "interleaved".
        is_moe: Whether the first dimension counts experts.
        weight_layout: "in_out", as in Paddle, or "out_in".

    Returns:
        The whole tensor or array.

    Raises:
        ValueError: The shards do not fit each other or the arguments.
    """
    listed = _listed(shards)
    gated = _checks.flag("gated", gated)
    _checks.choice("gate_layout", gate_layout, ("concat", "interleaved"))
    arrays = [_to_numpy(f"shards[{rank}]", shard) for rank, shard in enumerate(listed)]
    axis = _first_axis(arrays[0], is_moe, weight_layout)
    _require_alike(arrays, axis)
    if gated and (odd := [array.shape[axis] for array in arrays if array.shape[axis] % 2]):
        raise ValueError(f"A gated shard cannot have the odd width {odd[0]}. Check gated.")
    parts = [
        np.split(array, 2 if gated and gate_layout == "concat" else 1, axis) for array in arrays
    ]
    in_order = [piece for part in zip(*parts, strict=True) for piece in part]
    return _like(listed[0], np.ascontiguousarray(np.concatenate(in_order, axis)))


def merge_mlp_2_param(
    shards: Sequence[Array | None], is_moe: bool = False, *, weight_layout: WeightLayout = "in_out"
) -> Array:
    """Merges the shards that `shard_mlp_2_param` has made.

    Args:
        shards: Every rank's shard, in order. For a bias, all but the first are None.
        is_moe: Whether the first dimension counts experts.
        weight_layout: "in_out", as in Paddle, or "out_in".

    Returns:
        The whole tensor or array.

    Raises:
        ValueError: The shards do not fit each other or the arguments.
    """
    listed = _listed(shards)
    first = _to_numpy("shards[0]", listed[0])
    axis = _second_axis(first, is_moe, weight_layout)
    if axis is None:
        if any(shard is not None for shard in listed[1:]):
            raise ValueError("Only rank 0 has the second bias. Pass None for the other ranks.")
        return _like(listed[0], first.copy())
    arrays = [_to_numpy(f"shards[{rank}]", shard) for rank, shard in enumerate(listed)]
    _require_alike(arrays, axis)
    return _like(listed[0], np.ascontiguousarray(np.concatenate(arrays, axis)))


def _is_bias(array: NDArray[Any], is_moe: bool, weight_layout: str) -> bool:
    _checks.choice("weight_layout", weight_layout, ("in_out", "out_in"))
    bias_rank = 2 if _checks.flag("is_moe", is_moe) else 1
    if array.ndim not in (bias_rank, bias_rank + 1):
        raise ValueError(
            f"The shape {list(array.shape)} does not fit is_moe={is_moe}, where a bias has "
            f"{bias_rank} dimension(s) and a weight {bias_rank + 1}. Set is_moe=True exactly when "
            "the first dimension counts experts."
        )
    return array.ndim == bias_rank


def _first_axis(array: NDArray[Any], is_moe: bool, weight_layout: str) -> int:
    is_last = _is_bias(array, is_moe, weight_layout) or weight_layout == "in_out"
    return array.ndim - (1 if is_last else 2)


def _second_axis(array: NDArray[Any], is_moe: bool, weight_layout: str) -> int | None:
    if _is_bias(array, is_moe, weight_layout):
        return None
    return array.ndim - (2 if weight_layout == "in_out" else 1)


def _listed(shards: object) -> list[Any]:
    if isinstance(shards, np.ndarray):
        raise TypeError("shards must be a list of every rank's shard, not one array.")
    if not (listed := _checks.sequence("shards", shards, of="every rank's shard")):
        raise ValueError("shards is empty. Pass every rank's shard.")
    return listed


def _require_alike(arrays: list[NDArray[Any]], axis: int) -> None:
    kinds = [(a.dtype, a.ndim, a.shape[:axis], a.shape[axis + 1 :]) for a in arrays]
    for rank, array in enumerate(arrays):
        if kinds[rank] != kinds[0]:
            raise ValueError(
                f"shards[{rank}] is {array.dtype} {list(array.shape)}, but shards[0] is "
                f"{arrays[0].dtype} {list(arrays[0].shape)}. They may differ on axis {axis} only: "
                "check is_moe and weight_layout."
            )


def _to_numpy(name: str, param: object) -> NDArray[Any]:
    if isinstance(param, np.ndarray):
        return param
    if not isinstance(param, Tensor):
        raise TypeError(
            f"{name} must be a Paddle tensor or a NumPy array, not {type(param).__name__}."
        )
    _checks.has_storage(name, param)
    return to_numpy(param)


def _like(original: Any, array: NDArray[Any]) -> Any:
    return array if isinstance(original, np.ndarray) else from_numpy(array, original)
