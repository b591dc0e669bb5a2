"""Who holds a parameter."""

from typing import NamedTuple

Ranks = tuple[int, ...]


class Placement(NamedTuple):
    """Who holds this rank's piece of a parameter, and whether its gradient counts here.

    `holders` are the ranks of this pipeline stage that have the same values. `copies` are those
    ranks again, in sets that have one copy of the gradient between them: single ranks, unless ZeRO
    slices it. For a weight that every stage has, they take in the other stages' too. The first set
    stands for all. `counts` says whether this rank's gradient enters the norm.
    """

    holders: Ranks
    copies: tuple[Ranks, ...]
    counts: bool

    @classmethod
    def of_whole_copies(cls, holders: Ranks, rank: int) -> "Placement":
        return cls(holders, tuple((each,) for each in holders), (rank,) == holders[:1])
