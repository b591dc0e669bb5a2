"""Computes each rank's shard of a tensor, and makes the parameters that hold such shards."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.fleet import is_column_layer
from paddle_moe._paddle.patches import before_gathering_columns
from paddle_moe._paddle.tensors import from_numpy, new_parameter, to_numpy
from paddle_moe.layout import names, records
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.layout.shard import Parts, Range, Shard
from paddle_moe.layout.spec import declare, spec_of
from paddle_moe.sharding.lazy_init import is_unfilled

DEFAULT_GRANULARITY = 32
PartsArgument = int | Sequence[int] | None

# By the name of a bias, which has no link to its layer.
_weights: WeakValueDictionary[str, Tensor] = WeakValueDictionary()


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
    whole: Tensor,
    shard: Shard,
    *,
    split: bool,
    parts: Parts | None = None,
    padded_shape: Any = None,
) -> Tensor:
    """A new parameter with the name and attributes of `whole`. `split` is its `is_distributed`."""
    if spec_of(whole).shard is not None:
        raise ValueError(f"Parameter '{whole.name}' is sharded already. Shard a model only once.")
    if is_unfilled(whole):
        local = new_parameter(paddle.empty(padded_shape or shard.shape, whole.dtype))
    else:
        _checks.has_storage(f"Parameter '{whole.name}'", whole)
        values = shard.take(to_numpy(whole), padded_shape)
        local = new_parameter(from_numpy(values, whole))
    vars(local).update(vars(whole), is_distributed=split)
    local.name, local.stop_gradient = whole.name, whole.stop_gradient
    declare(local, shard=shard, parts=parts or _parts_of(whole) or Parts())
    _pair_by_name(whole if spec_of(whole).parts else local)
    return local


def _pair_by_name(weight: Tensor) -> None:
    if match := re.fullmatch(r"(\w*linear_\d+)\.w_0", weight.name):  # as Paddle names them
        _weights[f"{match[1]}.b_0"] = weight


def pair_bias(bias: Tensor, weight: Tensor) -> None:
    """Says whose bias it is, so that it has that weight's parts."""
    _weights[bias.name] = weight


def _parts_of(parameter: Tensor) -> Parts | None:
    """Its declared parts, which for a bias are those of its weight."""
    spec, weight = spec_of(parameter), _weights.get(parameter.name)
    if weight is None or spec.shard is not None or spec_of(weight).shape[-1:] != spec.shape[-1:]:
        return spec.parts
    theirs = spec_of(weight).parts
    if spec.parts and theirs and spec.parts[:2] != theirs[:2]:
        raise ValueError(
            f"The bias '{spec.name}' has {_in_words(spec.parts)}, but its weight has "
            f"{_in_words(theirs)}. Declare only the weight's."
        )
    return theirs or spec.parts


def _in_words(parts: Parts) -> str:
    count, is_equal = len(parts.shares), max(parts.shares) == 1
    text = f"{count} equal parts" if is_equal else f"parts in the ratio {list(parts.shares)}"
    text = "a single part" if count == 1 else text
    text += f" in {parts.groups} groups" * (parts.groups > 1)
    return text + f" of heads of {parts.head_size}" * bool(parts.head_size)


def _shares(parts: PartsArgument, shape: Sequence[int], axis: int = -1) -> tuple[int, ...]:
    """The ratio of the parts' widths, in lowest terms."""
    if isinstance(parts, Sequence) and parts:
        widths = [_checks.integer("Each part", each) for each in parts]
        return tuple(each // math.gcd(*widths) for each in widths)
    if (count := _checks.integer("parts", parts)) > (shape[axis] if shape else 0):
        raise ValueError(f"A weight of the shape {list(shape)} has no {count} equal parts.")
    return (1,) * count


def _degree_and_rank(parameter: Tensor, layout: Layout) -> tuple[int, int]:
    if spec_of(parameter).expert:
        return layout.expert_tp, layout.expert_tp_rank
    return layout.tp, layout.tp_rank


def _cut(
    whole: Tensor, axis: int, given: PartsArgument, ranks: tuple[int, int], granularity: int | None
) -> tuple[list[Range], Parts | None]:
    """This rank's ranges on an axis, and the parts that they follow if it is the last one."""
    size, is_last = whole.shape[axis], axis % whole.ndim == whole.ndim - 1
    declared = _parts_of(whole) if is_last else None
    asked = Parts() if given is None else Parts(_shares(given, whole.shape, axis))
    parts = declared or asked
    if given is not None and asked.shares != parts.shares:
        raise ValueError(
            f"parts is {given}, but '{spec_of(whole).name}' has {_in_words(parts)}, by its "
            "declaration or its weight's. Leave out parts, or correct declare_parts."
        )
    fused = parts if is_last else None
    if not parts.needs_even_cut:
        return fused_ranges(size, len(parts.shares), *ranks, granularity), fused
    if not parts.fits(size):
        raise ValueError(f"A size of {size} has no {_in_words(parts)}. Correct parts.")
    ranges, unit = parts.cut(size, *ranks), size // sum(parts.shares) // ranks[0]
    if granularity is not None and unit % _checks.integer("granularity", granularity):
        raise ValueError(
            f"An even split of {_in_words(parts)} over {ranks[0]} ranks is in units of {unit}, "
            f"which is no multiple of granularity={granularity}. Use less, or a smaller tp."
        )
    return ranges, fused


def split_parameter(
    parameter: Tensor,
    layout: Layout,
    *,
    axis: int = -1,
    parts: PartsArgument = None,
    granularity: int | None = None,
) -> Tensor:
    """Shards a parameter over `tp`, or over `expert_tp` if it belongs to an expert.

    Args:
        parameter: The whole parameter, which is not changed.
        layout: The parallel layout.
        axis: The axis to shard.
        parts: How many equal fused parts that axis has, or their widths. Each is sharded
            separately. By default the last axis follows `declare_parts`, and a bias its weight.
        granularity: Each shard's width is a multiple of this: by default 32, or less where that
            does not fit.

    Returns:
        This rank's shard, with the parameter attributes that clipping and checkpoints read.

    Raises:
        ValueError: The parameter is sharded already, `parts` contradicts its declaration, or the
            axis cannot be divided in that way.
    """
    _checks.instance("parameter", parameter, Tensor, "a parameter")
    require_layout(layout)
    if _checks.integer("axis", axis, least=-parameter.ndim) >= parameter.ndim:
        raise ValueError(f"axis is {axis}, but the parameter has {parameter.ndim} dimension(s).")
    ranks = _degree_and_rank(parameter, layout)
    ranges, fused = _cut(parameter, axis, parts, ranks, granularity)
    shard = Shard.everything(parameter.shape).cut(axis, ranges)
    local = shard_parameter(parameter, shard, split=ranks[0] > 1, parts=fused)
    assign_layout(local, layout)
    return local


def split_experts(
    parameter: Tensor,
    layout: Layout,
    *,
    axis: int | None = None,
    parts: PartsArgument = None,
    granularity: int | None = None,
) -> Tensor:
    """Shards a stack of experts over the expert-parallel ranks.

    Args:
        parameter: The stack of all experts, which is not changed.
        layout: The parallel layout.
        axis: The intermediate dimension, if it has one, which is sharded over `expert_tp`.
        parts, granularity: For that axis, as in `split_parameter`.

    Returns:
        This rank's experts, with the parameter attributes that clipping and checkpoints read.

    Raises:
        ValueError: `ep` does not divide the experts, `parts` contradicts the declaration, or the
            axis cannot be divided in that way.
    """
    _checks.instance("parameter", parameter, Tensor, "a parameter")
    require_layout(layout)
    _checks.divides("ep", layout.ep, "num_experts", parameter.shape[0])
    each = parameter.shape[0] // layout.ep
    own = (layout.ep_rank * each, (layout.ep_rank + 1) * each)
    shard, fused = Shard.everything(parameter.shape).cut(0, [own]), None
    if axis is not None:
        if not 0 < abs(_checks.integer("axis", axis, least=-parameter.ndim)) < parameter.ndim:
            raise ValueError(f"axis is {axis}. Use one from 1 to {parameter.ndim - 1}.")
        ranks = layout.expert_tp, layout.expert_tp_rank
        ranges, fused = _cut(parameter, axis, parts, ranks, granularity)
        shard = shard.cut(axis, ranges)
    is_split = axis is not None and layout.expert_tp > 1
    local = shard_parameter(parameter, shard, split=is_split, parts=fused)
    local.is_expert, local.is_stacked, local.no_sync = True, True, layout.ep > 1
    assign_layout(local, layout)
    return local


def declare_parts(
    parameter: Tensor,
    parts: int | Sequence[int] = 1,
    *,
    groups: int = 1,
    head_size: int | None = None,
) -> Tensor:
    """Declares which matrices are fused side by side on a weight's last axis.

    Call it before you shard the weight. `ColumnParallelLinear`, `split_parameter`, `split_experts`,
    Muon and checkpoints all follow it. What a rank gets depends on the arguments:

    - With `2`, as for gate and up, it gets the same range of each part, in units of `granularity`.
    - With widths such as `[32, 16, 16]`, it gets an equal fraction of each part, and `tp` must
      divide each width.
    - With `head_size` too, it gets whole key heads with their query heads, and `tp` must divide the
      key heads.
    - With `groups=2`, as for q, k, v, q, k, v, it gets whole groups, and `tp` must divide the
      groups.

    The last three shard evenly, so pass `granularity=1` when you shard the next layer's weight. A
    shard of fleet's column-parallel layers is taken to hold the same, unless the layer has
    `gather_output`.

    A bias follows its weight in `ColumnParallelLinear`, in fleet's column-parallel layers and in a
    policy. `split_parameter` finds a `Linear`'s bias by the name that Paddle has generated. Give
    any other bias, such as that of a stack of experts, the same declaration. If a bias gets other
    columns than its weight, any call that is given the model raises.

    Args:
        parameter: The weight.
        parts: The number of equal parts, or a list of the parts' widths or of their ratio.
        groups: How many times the sequence of parts repeats, if they are interleaved.
        head_size: The width of an attention head, if the parts are q, k or v.

    Returns:
        The same weight.

    Raises:
        ValueError: The weight's width does not hold such parts, or it is sharded across them.
    """
    _checks.instance("parameter", parameter, Tensor, "a parameter")
    spec = spec_of(parameter)
    head_size = None if head_size is None else _checks.integer("head_size", head_size)
    width = spec.shape[-1] if parameter.ndim else 0
    own = Parts(_shares(parts, spec.shape), _checks.integer("groups", groups), head_size)
    # How many ranks fleet has sharded it over shows only in a step.
    is_fleets = spec.split and spec.shard is None
    if not width or not (Parts(own.shares) if is_fleets else own).fits(width):
        raise ValueError(f"A weight of the shape {list(parameter.shape)} has no {_in_words(own)}.")
    if spec.shard and spec.parts and spec.layout and spec.shard.shape[-1] < width:
        follows = own[:2] == spec.parts[:2]
        if own.needs_even_cut:
            ranges = own.cut(width, *_degree_and_rank(parameter, spec.layout))
            follows = tuple(ranges) == spec.shard.ranges[-1]
        if not follows:
            raise ValueError(
                f"'{spec.name}' is sharded already, and its shards do not follow "
                f"{_in_words(own)}. Call declare_parts before you shard it."
            )
    declare(parameter, parts=own)
    _pair_by_name(parameter)
    if is_fleets:  # an optimizer that is given a list never sees the layer
        before_gathering_columns(_follow_fleets_layer)
    return parameter


def _follow_fleets_layer(layer: Any) -> None:
    """Completes a weight's declaration with what only its layer knows."""
    if not is_column_layer(layer) or not (spec := spec_of(layer.weight)).parts or spec.shard:
        return
    for each in (each for each in (layer.weight, layer.bias) if each is not None):
        declare(each, parts=spec.parts)
        if layer.gather_output and spec.split:  # its output has the ranks' columns end to end
            ranks = layer.world_size, layer.model_parallel_group.rank
            declare(each, shard=Shard.of_even_split(each.shape, -1, None, *ranks))


def require_matching_biases(parameters: Iterable[Tensor]) -> None:
    """Raises if a bias has other columns than a fused weight. Takes one layer's own parameters.

    A bias is known by its shape, since names such as `w1` and `b1` follow no rule.
    """
    specs = (spec_of(each) for each in parameters)
    cut = [(s, s.shard.ranges[-1]) for s in specs if s.shard and s.shard.shape[-1:] != s.shape[-1:]]
    for bias, columns in cut:
        weights = [
            (weight, theirs)
            for weight, theirs in cut
            if weight.shape[-2:-1] > (1,)
            and bias.shape in ((*weight.shape[:-2], *one, weight.shape[-1]) for one in ((), (1,)))
            and (len(bias.shape) == 1 or bias.stacked or bias.shape[-2] == 1)
        ]
        if not weights or any(theirs == columns for _, theirs in weights):
            continue
        weight = weights[0][0]
        if (weight.parts or Parts())[:2] != (bias.parts or Parts())[:2]:
            raise ValueError(
                f"'{bias.name}' is sharded as {_in_words(bias.parts or Parts())}, and the weight "
                f"'{weight.name}' as {_in_words(weight.parts or Parts())}, so their columns do not "
                "match. Give both the same declare_parts before you shard them. If it is not that "
                "weight's bias, keep it in another layer."
            )


names.on_layer.append(_follow_fleets_layer)
names.on_layer.append(lambda layer: require_matching_biases(layer.parameters(False)))


def assign_layout(parameter: Tensor, layout: Layout) -> None:
    """Records what it has been sharded over, which a clip with no layout then takes."""
    declare(parameter, layout=layout)
    spec = spec_of(parameter)
    if spec.shard is not None and spec.shard.shape != spec.shape:
        records.edit(parameter).is_our_shard = True
