"""The matrices that lie side by side in a fused weight."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

Range = tuple[int, int]


class Columns(NamedTuple):
    """Those of one matrix: a range, which comes again in each group."""

    start: int
    width: int
    groups: int


class Parts(NamedTuple):
    """How a weight's last axis is made up: of equal groups, each with its share of every part."""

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

    def cut(self, width: int, degree: int, rank: int) -> list[Range]:
        """What one of fleet's layers holds: whole groups, or without those a share of each part."""
        wholes = [(0, width)] if self.groups > 1 else self._ranges(width)
        return [
            (a + (b - a) * rank // degree, a + (b - a) * (rank + 1) // degree) for a, b in wholes
        ]

    def _ranges(self, width: int) -> Iterator[Range]:
        unit = width // sum(self.shares)
        return pairwise(unit * end for end in accumulate(self.shares, initial=0))
