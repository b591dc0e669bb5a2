"""Where a clip learns who holds what: from a layout, fleet, an expert group or a mesh."""

from typing import Any
from zlib import crc32

import paddle.distributed as dist

from paddle_moe import _warnings
from paddle_moe.comm import process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.fleet_grid import fleet_grid
from paddle_moe.layout.grid import Grid
from paddle_moe.layout.layout import Layout, require_same_cut
from paddle_moe.layout.marks import Marks
from paddle_moe.layout.placement import Placement, Ranks


class Ownership:
    """Every rank of `group` has a copy of each gradient. With no group, nothing is added up."""

    has_only_copies = False

    def __init__(self, group: Group | None = None) -> None:
        self.group = group
        self.rank: int = dist.get_rank()
        self.stages: Ranks = (self.rank,)  # this rank and its peers in the other pipeline stages
        self.expert_shards: Ranks = (self.rank,)  # the ranks that split this one's experts
        self.uses_zero = False
        self.zero_is_fleets = self.zero_is_ours = False
        self._everywhere = Placement.of_whole_copies(
            (self.rank,) if group is None else tuple(group.ranks), self.rank
        )
        self._only_here = Placement.of_whole_copies((self.rank,), self.rank)
        self._warned = False

    def __str__(self) -> str:
        """The same on all ranks that go by the same thing."""
        return type(self).__name__

    def placement(self, marks: Marks, name: str) -> Placement:
        return self._everywhere

    def ranks_with_other_values(self, placement: Placement, ranks: set[int]) -> set[int]:
        return ranks - set(placement.holders)

    def scope(self, marks: Marks) -> str:
        """See slots.py."""
        return "everywhere"

    def _warn_once(self, name: str, problem: str) -> None:
        if not self._warned:
            self._warned = True
            _warnings.warn(
                f"Parameter '{name}' is marked as differing between ranks, but the clip {problem}. "
                "Pass layout=paddle_moe.Layout(...) to the clip."
            )


class WithoutLayout(Ownership):
    has_only_copies = True

    def placement(self, marks: Marks, name: str) -> Placement:
        if (marks.split or (marks.expert and not marks.all_experts)) and dist.get_world_size() > 1:
            self._warn_once(name, "was given no layout, so it measures one rank's part alone")
        return self._everywhere


class ByExpertGroup(Ownership):
    """Experts differ over the group, and all else is the same on all of its ranks."""

    def placement(self, marks: Marks, name: str) -> Placement:
        if marks.split and not marks.expert:
            self._warn_once(name, "only knows moe_group, so it counts one shard of it")
            return self._only_here._replace(counts=self._everywhere.counts)
        if marks.expert and marks.layout is not None:
            own, given = marks.layout._grid, self._everywhere.holders
            holders = own.holders(self.rank, marks)
            covers = len(holders) * len(given) == own.degree("stage")
            if not covers or len({*holders} & {*given}) > 1:
                self._warn_once(name, f"has a moe_group that does not fit {marks.layout}")
        return self._only_here if marks.expert else self._everywhere

    def ranks_with_other_values(self, placement: Placement, ranks: set[int]) -> set[int]:
        return ranks & set(self._everywhere.holders) - set(placement.holders)

    def scope(self, marks: Marks) -> str:
        return f":rank {self.rank}" if marks.expert else "everywhere"


class ByGrid(Ownership):
    def __init__(self, grid: Grid, always_reduce: bool) -> None:
        needs_others = not grid.is_pure_data_parallel or (always_reduce and len(grid.places) > 1)
        super().__init__(process_groups.world() if needs_others else None)
        self._grid, self.has_only_copies = grid, grid.is_pure_data_parallel
        self.stages = grid.peers("pp", self.rank)
        self.expert_shards = grid.peers("expert_tp", self.rank)
        self.uses_zero = grid.degree("sharding") > 1

    def __str__(self) -> str:
        degrees = (f"{axis}={self._grid.degree(axis)}" for axis in _CUTS)
        return f"{', '.join(degrees)} (order of ranks {crc32(repr(self._grid.places).encode()):x})"

    def placement(self, marks: Marks, name: str) -> Placement:
        require_same_cut(name, marks, self._grid, "the clip")
        placement = self._grid.placement(self.rank, marks)
        if self.group is None:  # so each rank measures its own copy
            return placement._replace(counts=True)
        return placement

    def scope(self, marks: Marks) -> str:
        return self._grid.scope(self.rank, marks)


class ByFleet(ByGrid):
    def placement(self, marks: Marks, name: str) -> Placement:
        # Some trainers spread such experts over the data-parallel ranks without telling fleet.
        if marks.no_sync and self._grid.degree("ep") == 1 and self._grid.degree("dp") > 1:
            raise ValueError(
                f"Parameter '{name}' is marked no_sync, but fleet has ep_degree=1, so the clip "
                "cannot tell which ranks hold different experts. Set ep_degree, or pass "
                "layout=paddle_moe.Layout(ep=...) or moe_group=... to the clip."
            )
        return super().placement(marks, name)


class ByMesh(Ownership):
    """Auto-parallel: placements say who owns a DistTensor, and any other tensor is replicated."""

    def __init__(self) -> None:
        super().__init__(process_groups.world())


class BySlices(Ownership):
    """Auto-parallel's fused ZeRO: each rank of the group has its own slices of flat buffers."""

    def placement(self, marks: Marks, name: str) -> Placement:
        return self._only_here


_CUTS = ("tp", "pp", "ep", "expert_tp", "sharding")


def find_ownership(
    layout: Layout | None,
    moe_group: Group | None,
    topology: Any | None,
    always_reduce: bool,
    zero_is_ours: bool,
) -> Ownership:
    """From what the clip was given, checked against fleet's `topology` if there is one."""
    fleet = None if topology is None else fleet_grid(topology)
    if moe_group is not None and moe_group.nranks > 1:
        if fleet is not None and fleet.degree("pp") * fleet.degree("sharding") > 1:
            raise ValueError(
                f"Fleet has pp={fleet.degree('pp')} and sharding={fleet.degree('sharding')}, of "
                "which moe_group says nothing, so the norm would be a part's. Leave out moe_group."
            )
        return ByExpertGroup(moe_group)
    if layout is not None:
        if fleet is not None:
            _require_fit(layout, fleet, zero_is_ours)
        ownership = ByGrid(layout._grid, always_reduce)
    elif fleet is not None:
        ownership = (ByFleet if moe_group is None else ByGrid)(fleet, always_reduce)
    else:
        checks_all = always_reduce and dist.get_world_size() > 1
        return WithoutLayout(process_groups.world() if checks_all else None)
    ownership.zero_is_fleets = fleet is not None and fleet.degree("sharding") > 1
    ownership.zero_is_ours = zero_is_ours
    return ownership


def _require_fit(layout: Layout, fleet: Grid, zero_is_ours: bool) -> None:
    # Experts of the user's own are fine, as long as no optimizer of fleet's divides them up.
    may_add_experts = fleet.degree("ep") == fleet.degree("sharding") == 1
    axes = ("tp", "pp", "sharding") if may_add_experts else _CUTS
    for axis in axes[:2] if zero_is_ours else axes:
        ours, theirs = layout._grid.parts(axis), fleet.parts(axis)
        if ours == theirs:
            continue
        problem = f"{axis}={len(ours[0])}, but fleet has {axis}={len(theirs[0])}"
        if len(ours) == len(theirs):
            ranks = (list(grid.peers(axis, layout.rank)) for grid in (layout._grid, fleet))
            problem = "the {} ranks {}, but fleet has {}".format(axis, *ranks)
        if fleet.is_pure_data_parallel:
            _warnings.warn(
                f"The clip's layout has {problem}. Fleet's model and optimizer take all ranks for "
                "copies. Give fleet the same degrees, or do not call fleet.init."
            )
            return
        if axis == "ep" and fleet.degree("ep") == 1:
            raise ValueError(
                f"The clip's layout has {problem}. Fleet's ZeRO would overwrite one rank's experts "
                "with another's. Use fleet's ep_degree, or sharding_degree=1."
            )
        raise ValueError(
            f"The clip's layout has {problem}. Give fleet the degrees that you want, and leave out "
            "layout or pass Layout.from_fleet()."
        )
