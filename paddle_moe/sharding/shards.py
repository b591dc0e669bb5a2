"""The arithmetic of cutting a tensor. Functions, layers and checkpoints all use this one."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import _checks, _paddle
from paddle_moe.interop.declared import Axes
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.sharding.hollow import is_hollow

Range = tuple[int, int]
Box = tuple[slice, ...]

DEFAULT_GRANULARITY = 32


def shard_range(size: int, num_shards: int, shard_rank: int, granularity: int) -> Range:
    """Whole units of `granularity`, with the earlier ranks taking the remainder."""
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
    """The default, halved until it fits."""
    granularity = DEFAULT_GRANULARITY
    while granularity > 1 and (size % granularity or size // granularity < num_shards):
        granularity //= 2
    return granularity


def fused_ranges(
    size: int, parts: int, num_shards: int, shard_rank: int, granularity: int | None
) -> list[Range]:
    """The same cut of each of `parts` equal parts that lie one after another, as Q, K and V do."""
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


@dataclass(frozen=True)
class Shard:
    """Which part of a whole tensor a rank holds: on each axis, some ranges, laid end to end.

    The local tensor may be longer than that. What follows is padding.
    """

    whole_shape: tuple[int, ...]
    ranges: tuple[tuple[Range, ...], ...]

    @classmethod
    def everything(cls, shape: Any) -> "Shard":
        return cls(tuple(shape), tuple(((0, size),) for size in shape))

    def cut(self, axis: int, ranges: list[Range]) -> "Shard":
        every = list(self.ranges)
        every[axis] = tuple(ranges)
        return Shard(self.whole_shape, tuple(every))

    def along(self, axes: Axes, local_shape: Sequence[int]) -> "Shard":
        """Of a tensor whose axes run along those of this one. Where they are None, it is whole."""
        parts = [
            (size, ((0, size),)) if axis is None else (self.whole_shape[axis], self.ranges[axis])
            for axis, size in zip(axes, local_shape, strict=True)
        ]
        return Shard(tuple(size for size, _ in parts), tuple(ranges for _, ranges in parts))

    def within(self, box: Box) -> "Shard":
        """Of a block of the local tensor."""
        every = []
        for ranges, axis in zip(self.ranges, box, strict=True):
            starts = itertools.accumulate((stop - start for start, stop in ranges), initial=0)
            cut = (
                (max(start, start + axis.start - at), min(stop, start + axis.stop - at))
                for (start, stop), at in zip(ranges, starts, strict=False)
            )
            every.append(tuple((start, stop) for start, stop in cut if start < stop))
        return Shard(self.whole_shape, tuple(every))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in ranges) for ranges in self.ranges)

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Pairs of where a block lies in the whole tensor and in the local one."""
        by_axis = []
        for ranges in self.ranges:
            ends = itertools.accumulate(stop - start for start, stop in ranges)
            pairs = zip(ranges, ends, strict=True)
            by_axis.append(
                [(slice(a, b), slice(end - b + a, end)) for (a, b), end in pairs if b > a]
            )
        for pairs_of_box in itertools.product(*by_axis):
            yield tuple(pair[0] for pair in pairs_of_box), tuple(pair[1] for pair in pairs_of_box)

    def overlaps(self, block: Box) -> Iterator[tuple[Box, Box]]:
        """Pairs of the same values in a block of the whole tensor and in the local one."""
        for there, here in self.boxes():
            inside, local = [], []
            for held, at, axis in zip(there, here, block, strict=True):
                low, high = max(held.start, axis.start), min(held.stop, axis.stop)
                inside.append(slice(low - axis.start, high - axis.start))
                local.append(slice(low + at.start - held.start, high + at.start - held.start))
            if all(axis.start < axis.stop for axis in inside):
                yield tuple(inside), tuple(local)

    def take(self, whole: NDArray[Any], padded_shape: Any = None) -> NDArray[Any]:
        local = np.zeros(padded_shape or self.shape, whole.dtype)
        for there, here in self.boxes():
            local[here] = whole[there]
        return local

    def put(self, local: NDArray[Any], whole: NDArray[Any]) -> None:
        for there, here in self.boxes():
            whole[there] = local[here]


def boxes_of_span(shape: Sequence[int], span: range) -> Iterator[Box]:
    """The blocks that some consecutive elements of a tensor make up, in order."""
    start, strides = span.start, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < span.stop:
        index = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        axis = next(a for a, s in enumerate(strides) if start % s == 0 and start + s <= span.stop)
        count = min(shape[axis] - index[axis], (span.stop - start) // strides[axis])
        lengths = [*[1] * axis, count, *shape[axis + 1 :]]
        yield tuple(slice(at, at + length) for at, length in zip(index, lengths, strict=True))
        start += count * strides[axis]


def shard_of(tensor: Tensor) -> Shard | None:
    return getattr(tensor, "shard_of_whole", None)


def cut_parameter(whole: Tensor, shard: Shard, *, split: bool, padded_shape: Any = None) -> Tensor:
    """A new parameter with the name and attributes of `whole`. `split` is its `is_distributed`."""
    if shard_of(whole) is not None:
        raise ValueError(f"Parameter '{whole.name}' is sharded already. Shard a model only once.")
    if is_hollow(whole):
        local = _paddle.new_parameter(paddle.empty(padded_shape or shard.shape, whole.dtype))
    else:
        _checks.has_storage(f"Parameter '{whole.name}'", whole)
        values = shard.take(whole.numpy(), padded_shape)
        local = _paddle.new_parameter(_paddle.from_numpy(values, whole))
    vars(local).update(vars(whole), is_distributed=split, shard_of_whole=shard)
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
    """This rank's shard over `tp` as a new parameter, marked for the clip and for checkpoints.

    Each of `parts` equal parts of the axis is cut separately, into multiples of `granularity`: by
    default 32, or less where that does not fit.
    """
    _checks.instance("parameter", parameter, Tensor, "a parameter")
    require_layout(layout)
    if _checks.integer("axis", axis, least=-parameter.ndim) >= parameter.ndim:
        raise ValueError(f"axis is {axis}, but the parameter has {parameter.ndim} dimension(s).")
    ranges = fused_ranges(parameter.shape[axis], parts, layout.tp, layout.tp_rank, granularity)
    shard = Shard.everything(parameter.shape).cut(axis, ranges)
    local = cut_parameter(parameter, shard, split=layout.tp > 1)
    local.sharded_over = layout
    return local
