"""Describes which part of an unsharded tensor a rank holds, and the parts of a fused weight."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_moe import _checks
from paddle_moe.layout.state_tensor import Axes

Range = tuple[int, int]


class Columns(NamedTuple):
    """Describes one matrix's columns in a fused weight: a range, which repeats in each group."""

    start: int
    width: int
    groups: int


class Parts(NamedTuple):
    """Describes a fused weight's last axis: equal groups, each with its share of every part."""

    shares: tuple[int, ...] = (1,)
    groups: int = 1
    head_size: int | None = None  # if the parts are of queries, keys or values

    def columns(self, width: int, by_head: bool = False) -> list[Columns]:
        if by_head and self.head_size:
            return [Columns(start, self.head_size, 1) for start in range(0, width, self.head_size)]
        return [Columns(a, b - a, self.groups) for a, b in self._ranges(width // self.groups)]

    def fits(self, width: int) -> bool:
        if width % (self.groups * sum(self.shares)):
            return False
        return all(each.width % (self.head_size or 1) == 0 for each in self.columns(width))

    @property
    def needs_even_cut(self) -> bool:
        """Whether it is more than equal parts side by side, whose shards may differ in width."""
        return max(*self.shares, self.groups) > 1 or self.head_size is not None

    def cut(self, width: int, degree: int, rank: int) -> list[Range]:
        """One rank's equal share: whole groups, or without those the same fraction of each part."""
        count, unit = self.groups, "the number of groups"
        if count == 1:
            count = width // sum(self.shares) // (self.head_size or 1)
            unit = "the number of key heads" if self.head_size else "the parts' common width"
        _checks.divides("tp", degree, unit, count)
        wholes = [(0, width)] if self.groups > 1 else self._ranges(width)
        return [
            (a + (b - a) * rank // degree, a + (b - a) * (rank + 1) // degree) for a, b in wholes
        ]

    def _ranges(self, width: int) -> Iterator[Range]:
        unit = width // sum(self.shares)
        return pairwise(unit * end for end in accumulate(self.shares, initial=0))


Box = tuple[slice, ...]


@dataclass(frozen=True)
class Shard:
    """Says which part of a whole tensor a rank holds: on each axis, some ranges, laid end to end.

    The local tensor may be longer than that. What follows is padding.
    """

    whole_shape: tuple[int, ...]
    ranges: tuple[tuple[Range, ...], ...]

    @classmethod
    def everything(cls, shape: Any) -> "Shard":
        return cls(tuple(shape), tuple(((0, size),) for size in shape))

    @classmethod
    def of_even_split(
        cls, local_shape: Sequence[int], axis: int, parts: Parts | None, degree: int, rank: int
    ) -> "Shard":
        """Returns the shard of a tensor that one of fleet's layers has split evenly."""
        whole = list(local_shape)
        whole[axis] *= degree
        own = parts if parts is not None and axis in (-1, len(whole) - 1) else Parts()
        return cls.everything(whole).cut(axis, own.cut(whole[axis], degree, rank))

    def cut(self, axis: int, ranges: list[Range]) -> "Shard":
        every = list(self.ranges)
        every[axis] = tuple(ranges)
        return Shard(self.whole_shape, tuple(every))

    def along(self, axes: Axes, local_shape: Sequence[int]) -> "Shard":
        """The shard of a tensor whose axes run along these. Where they are None, it is whole."""
        parts = [
            (size, ((0, size),)) if axis is None else (self.whole_shape[axis], self.ranges[axis])
            for axis, size in zip(axes, local_shape, strict=True)
        ]
        return Shard(tuple(size for size, _ in parts), tuple(ranges for _, ranges in parts))

    def within(self, box: Box) -> "Shard":
        """The shard that a block of the local tensor is."""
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
