"""Which gradients this rank adds to the norm, and with whom it then adds up."""

import warnings
from typing import Any

import paddle.distributed as dist

from paddle_moe.parallel import process_groups
from paddle_moe.parallel.collectives import Group
from paddle_moe.parallel.fleet_grid import fleet_grid
from paddle_moe.parallel.grid import Grid
from paddle_moe.parallel.marks import Marks


class Ownership:
    """This process holds every gradient, or a copy of each: nothing to add up."""

    group: Group | None = None
    _warned = False

    def counts(self, marks: Marks, name: str) -> bool:
        if (marks.split or marks.expert) and dist.get_world_size() > 1:
            self._warn_once(name, "was given no layout, so it measures this rank's part alone")
        return True

    def _warn_once(self, name: str, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"Parameter '{name}' is marked as differing between ranks, but the clip {problem}. "
                "Pass layout=paddle_moe.Layout(...) to the clip.",
                stacklevel=2,
            )


class ByExpertGroup(Ownership):
    """Experts differ over the group, and all else is the same on all of its ranks."""

    def __init__(self, moe_group: Group) -> None:
        self.group = moe_group
        self._is_first = moe_group.rank == 0

    def counts(self, marks: Marks, name: str) -> bool:
        if marks.split and not marks.expert:
            self._warn_once(name, "only knows moe_group, so it counts one shard of it")
        return marks.expert or self._is_first


class ByGrid(Ownership):
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.group = None if grid.is_pure_data_parallel else process_groups.world()

    def counts(self, marks: Marks, name: str) -> bool:
        return self.group is None or self._grid.counts(dist.get_rank(), marks)


class ByFleet(ByGrid):
    def __init__(self, topology: Any) -> None:
        super().__init__(fleet_grid(topology))

    def counts(self, marks: Marks, name: str) -> bool:
        # Some trainers spread such experts over the data-parallel ranks without telling fleet.
        if marks.no_sync and self._grid.degree("ep") == 1 and self._grid.degree("dp") > 1:
            raise ValueError(
                f"Parameter '{name}' is marked no_sync, but fleet has ep_degree=1, so the clip "
                "cannot tell which ranks hold different experts. Set ep_degree, or pass "
                "layout=paddle_moe.Layout(ep=...) or moe_group=... to the clip."
            )
        return super().counts(marks, name)


class ByMesh(Ownership):
    """Auto-parallel: placements say who owns a DistTensor, and any other tensor is replicated."""

    def __init__(self) -> None:
        self.group = process_groups.world()

    def counts(self, marks: Marks, name: str) -> bool:
        return dist.get_rank() == 0


class BySlices(Ownership):
    """Auto-parallel's fused ZeRO: each rank of the group has its own slices of flat buffers."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def counts(self, marks: Marks, name: str) -> bool:
        return True
