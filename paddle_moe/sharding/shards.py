"""Computes each rank's shard of a tensor, and makes the parameters that hold such shards."""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.tensors import from_numpy, new_parameter, to_numpy
from paddle_moe.layout import records
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.layout.shard import Parts, Range, Shard
from paddle_moe.layout.spec import declare, spec_of
from paddle_moe.sharding.lazy_init import is_unfilled

DEFAULT_GRANULARITY = 32


def shard_range(size: int, num_shards: int, shard_rank: int, granularity: int) -> Range:
    """One rank's range, in whole units of `granularity`. Earlier ranks take the remainder."""
    size, num_shards = _checks.integer("The size", size), _checks.integer("num_shards", num_shards)
    shard_rank = _checks.integer("shard_rank", shard_rank, least=0)
    granularity = _checks.integer("granularity", granularity)
    if shard_rank >= num_shards:
        raise ValueError(
            f"shard_rank is {shard_rank}, but num_shards={num_shards}. Use 0 to {num_shards - 1}."
        )
    if size < num_shards:
        raise ValueError(f"A size of {size} leaves some of {num_shards} shards empty. Use fewer.")
    units, rest = divmod(size, granularity)
    if rest or units < num_shards:
        problem = "is not a multiple of" if rest else f"leaves some of {num_shards} shards empty at"
        raise ValueError(
            f"A size of {size} {problem} granularity={granularity}. "
            f"Use granularity={coarsest_granularity(size, num_shards)}."
        )
    each, extra = divmod(units, num_shards)
    start = shard_rank * each + min(shard_rank, extra)
    return start * granularity, (start + each + (shard_rank < extra)) * granularity


def coarsest_granularity(size: int, num_shards: int) -> int:
    """The default granularity, halved until it fits."""
    granularity = DEFAULT_GRANULARITY
    while granularity > 1 and (size % granularity or size // granularity < num_shards):
        granularity //= 2
    return granularity


def fused_ranges(
    size: int, parts: int, num_shards: int, shard_rank: int, granularity: int | None
) -> list[Range]:
    """One rank's range in each of `parts` equal parts that lie side by side, as Q, K and V do."""
    if size % _checks.integer("parts", parts):
        raise ValueError(
            f"A size of {size} does not hold {parts} equal parts. "
            "Check gated, parts and weight_layout against the tensor's shape."
        )
    part = size // parts
    if granularity is None:
        granularity = coarsest_granularity(part, num_shards)
    start, stop = shard_range(part, num_shards, shard_rank, granularity)
    return [(offset + start, offset + stop) for offset in range(0, size, part)]


def shard_parameter(
    whole: Tensor, shard: Shard, *, split: bool, parts: int = 1, padded_shape: Any = None
) -> Tensor:
    """A new parameter with the name and attributes of `whole`. `split` is its `is_distributed`.

    `parts` are of its last axis, and hold unless it has declared some.
    """
    if spec_of(whole).shard is not None:
        raise ValueError(f"Parameter '{whole.name}' is sharded already. Shard a model only once.")
    if is_unfilled(whole):
        local = new_parameter(paddle.empty(padded_shape or shard.shape, whole.dtype))
    else:
        _checks.has_storage(f"Parameter '{whole.name}'", whole)
        values = shard.take(to_numpy(whole), padded_shape)
        local = new_parameter(from_numpy(values, whole))
    vars(local).update(vars(whole), is_distributed=split)
    declare(local, shard=shard, parts=spec_of(whole).parts or Parts((1,) * parts))
    local.name, local.stop_gradient = whole.name, whole.stop_gradient
    return local


def split_parameter(
    parameter: Tensor,
    layout: Layout,
    *,
    axis: int = -1,
    parts: int = 1,
    granularity: int | None = None,
) -> Tensor:
    """Shards a parameter over the tensor-parallel ranks: of `expert_tp` if it is an expert's.

    Args:
        parameter: The whole parameter, which is not changed.
        layout: The parallel layout.
        axis: The axis to shard.
        parts: How many equal fused parts that axis has. Each is sharded separately.
        granularity: Each shard's width is a multiple of this: by default 32, or less where that
            does not fit.

    Returns:
        This rank's shard, with the parameter attributes that clipping and checkpoints read.

    Raises:
        ValueError: The parameter is sharded already, or the axis cannot be divided in that way.
    """
    _checks.instance("parameter", parameter, Tensor, "a parameter")
    require_layout(layout)
    if _checks.integer("axis", axis, least=-parameter.ndim) >= parameter.ndim:
        raise ValueError(f"axis is {axis}, but the parameter has {parameter.ndim} dimension(s).")
    is_expert = spec_of(parameter).expert
    degree, rank = (
        (layout.expert_tp, layout.expert_tp_rank) if is_expert else (layout.tp, layout.tp_rank)
    )
    ranges = fused_ranges(parameter.shape[axis], parts, degree, rank, granularity)
    shard = Shard.everything(parameter.shape).cut(axis, ranges)
    local = shard_parameter(
        parameter, shard, split=degree > 1, parts=_on_last_axis(parameter, axis, parts)
    )
    assign_layout(local, layout)
    return local


def split_experts(
    parameter: Tensor, layout: Layout, *, axis: int | None = None, parts: int = 1
) -> Tensor:
    """Shards a stack of experts over the expert-parallel ranks.

    Args:
        parameter: The stack of all experts, which is not changed.
        layout: The parallel layout.
        axis: The intermediate dimension, if it has one, which is sharded over `expert_tp`.
        parts: How many equal fused parts that axis has.

    Returns:
        This rank's experts, with the parameter attributes that clipping and checkpoints read.

    Raises:
        ValueError: `ep` does not divide the experts, or the axis cannot be divided in that way.
    """
    _checks.instance("parameter", parameter, Tensor, "a parameter")
    require_layout(layout)
    _checks.divides("ep", layout.ep, "num_experts", parameter.shape[0])
    each = parameter.shape[0] // layout.ep
    own = (layout.ep_rank * each, (layout.ep_rank + 1) * each)
    shard = Shard.everything(parameter.shape).cut(0, [own])
    if axis is not None:
        if not 0 < abs(_checks.integer("axis", axis, least=-parameter.ndim)) < parameter.ndim:
            raise ValueError(f"axis is {axis}. Use one from 1 to {parameter.ndim - 1}.")
        cut = (parts, layout.expert_tp, layout.expert_tp_rank, None)
        shard = shard.cut(axis, fused_ranges(parameter.shape[axis], *cut))
    is_split = axis is not None and layout.expert_tp > 1
    local = shard_parameter(
        parameter, shard, split=is_split, parts=_on_last_axis(parameter, axis, parts)
    )
    local.is_expert, local.is_stacked, local.no_sync = True, True, layout.ep > 1
    assign_layout(local, layout)
    return local


def _on_last_axis(parameter: Tensor, axis: int | None, parts: int) -> int:
    return parts if axis in (-1, parameter.ndim - 1) else 1


def declare_parts(
    parameter: Tensor,
    parts: int | Sequence[int] = 1,
    *,
    groups: int = 1,
    head_size: int | None = None,
) -> Tensor:
    """Declares which matrices are fused side by side on a weight's last axis.

    If one of fleet's layers has sharded it, each rank must hold its share of every part, in that
    order, or with `groups` some whole groups.

    Args:
        parameter: The weight.
        parts: How many equal ones there are, or the widths of all, or any multiple of those.
        groups: How often the whole weight goes through the parts, if they are interleaved.
        head_size: The width of an attention head, if the parts are q, k or v.

    Returns:
        The same weight.

    Raises:
        ValueError: The weight's width does not hold such parts.
    """
    _checks.instance("parameter", parameter, Tensor, "a parameter")
    spec, width = spec_of(parameter), parameter.shape[-1] if parameter.ndim else 0
    if isinstance(parts, Sequence) and parts:
        widths = [_checks.integer("Each part", each) for each in parts]
        problem = f"parts in the ratio {widths}"
    else:
        count = _checks.integer("parts", parts)
        widths, problem = [1] * min(count, width + 1), f"{count} equal parts"
    unit = math.gcd(*widths)
    head_size = None if head_size is None else _checks.integer("head_size", head_size)
    own = Parts(
        tuple(each // unit for each in widths), _checks.integer("groups", groups), head_size
    )
    # How many ranks fleet has sharded it over shows only in a step.
    is_fleets = spec.split and spec.shard is None
    if not width or not (Parts(own.shares).fits(width) if is_fleets else own.fits(spec.shape[-1])):
        details = f" in {groups} groups" * (groups > 1) + f" of heads of {head_size}" * bool(
            head_size
        )
        raise ValueError(
            f"A weight of the shape {list(parameter.shape)} has no {problem}{details}."
        )
    declare(parameter, parts=own)
    return parameter


def assign_layout(parameter: Tensor, layout: Layout) -> None:
    """Records what it has been sharded over, which a clip with no layout then takes."""
    declare(parameter, layout=layout)
    spec = spec_of(parameter)
    if spec.shard is not None and spec.shard.shape != spec.shape:
        records.edit(parameter).is_our_shard = True
