"""Says which ranks hold each parameter, going by a layout, fleet, an expert group or a mesh."""

from collections.abc import Callable, Iterator
from typing import Any
from zlib import crc32

import paddle.distributed as dist

from paddle_moe._paddle.fleet import fleet_topology
from paddle_moe.comm import process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.layout import records
from paddle_moe.layout.grid import Grid, Placement, Ranks, fleet_grid
from paddle_moe.layout.layout import Layout, require_same_sharding
from paddle_moe.layout.spec import Spec, spec_of

_PARALLEL_AXES = ("tp", "pp", "ep", "expert_tp", "sharding")


class Topology:
    """Says which ranks hold a parameter. In this base class, all of `group` hold replicas.

    With no group, nothing is summed across ranks.
    """

    has_only_replicas = False
    layout: Layout | None = None
    zero_is_fleets = False
    is_auto_parallel = False

    def __init__(self, group: Group | None = None) -> None:
        self.group = group
        self.rank: int = dist.get_rank()
        self._everywhere = Placement.of_whole_replicas(
            (self.rank,) if group is None else tuple(group.ranks), self.rank
        )
        self._only_here = Placement.of_whole_replicas((self.rank,), self.rank)

    def __str__(self) -> str:
        """The same on all ranks that go by the same thing."""
        return type(self).__name__

    def peers(self, axis: str, rank: int | None = None) -> Ranks:
        """The ranks along an axis from this one, or from `rank`."""
        return self._everywhere.holders if axis == "stage" else (self.rank,)

    def reduced_over(self, spec: Spec) -> Ranks:
        """The replicas that get one reduced gradient, so that their weights keep the same bits."""
        is_own = spec.split or spec.no_sync or (spec.expert and not spec.all_experts)
        return (self.rank,) if is_own else self._everywhere.holders

    @property
    def uses_zero(self) -> bool:
        return len(self.peers("sharding")) > 1

    def with_whole_gradients(self) -> "Topology":
        return self

    def placement(self, spec: Spec) -> Placement:
        return self._everywhere

    def ranks_with_other_values(self, placement: Placement, ranks: set[int]) -> set[int]:
        return ranks - set(placement.holders)

    def scope(self, spec: Spec) -> str:
        """The same for the ranks that hold shards or replicas of one whole tensor."""
        return "everywhere"


def _unplaceable(spec: Spec, problem: str) -> ValueError:
    return ValueError(
        f"Parameter '{spec.name}' is a shard or an expert's by its attributes, but the clip "
        f"{problem}. Pass layout=paddle_moe.Layout(...) to the clip."
    )


class WithoutLayout(Topology):
    """Takes all parameters for replicas, and raises for shards and experts if it `checks`."""

    has_only_replicas = True

    def __init__(self, group: Group | None, checks: bool, is_wrapped: bool = False) -> None:
        super().__init__(group)
        self._checks, self._is_wrapped = checks and dist.get_world_size() > 1, is_wrapped

    def placement(self, spec: Spec) -> Placement:
        are_replicas = spec.all_experts or (self._is_wrapped and not spec.no_sync)
        if self._checks and (spec.split or (spec.expert and not are_replicas)):
            raise _unplaceable(spec, "has no layout, so it would measure one rank's part alone")
        return self._everywhere


class ByExpertGroup(Topology):
    """Places other experts on each rank of a `moe_group`, and replicas of all else."""

    def placement(self, spec: Spec) -> Placement:
        if spec.split and not spec.expert:
            raise _unplaceable(spec, "only knows moe_group, so it would count one shard of it")
        if spec.expert and spec.layout is not None:
            own, given = spec.layout.grid, self._everywhere.holders
            holders = own.holders(self.rank, spec)
            covers = len(holders) * len(given) == own.degree("stage")
            if not covers or len({*holders} & {*given}) > 1:
                raise _unplaceable(spec, f"has a moe_group that does not fit {spec.layout}")
        return self._only_here if spec.expert else self._everywhere

    def ranks_with_other_values(self, placement: Placement, ranks: set[int]) -> set[int]:
        return ranks & set(self._everywhere.holders) - set(placement.holders)

    def reduced_over(self, spec: Spec) -> Ranks:
        return (self.rank,) if spec.expert else super().reduced_over(spec)

    def scope(self, spec: Spec) -> str:
        return f":rank {self.rank}" if spec.expert else "everywhere"


class ByGrid(Topology):
    """Places parameters by the grid of a Layout."""

    def __init__(self, grid: Grid, always_reduces: bool) -> None:
        needs_others = not grid.is_pure_data_parallel or (always_reduces and len(grid.places) > 1)
        super().__init__(process_groups.world() if needs_others else None)
        self._grid, self.has_only_replicas = grid, grid.is_pure_data_parallel

    def __str__(self) -> str:
        degrees = (f"{axis}={self._grid.degree(axis)}" for axis in _PARALLEL_AXES)
        return f"{', '.join(degrees)} (order of ranks {crc32(repr(self._grid.places).encode()):x})"

    def peers(self, axis: str, rank: int | None = None) -> Ranks:
        return self._grid.peers(axis, self.rank if rank is None else rank)

    def reduced_over(self, spec: Spec) -> Ranks:
        return self.peers(spec.sum_axis)

    def with_whole_gradients(self) -> Topology:
        whole = type(self)(self._grid.without_zero(), always_reduces=True)
        whole.layout = self.layout
        return whole

    def placement(self, spec: Spec) -> Placement:
        require_same_sharding(spec, self._grid, "the clip")
        placement = self._grid.placement(self.rank, spec)
        if self.group is None:  # so each rank measures its own replica
            return placement._replace(counts=True)
        return placement

    def scope(self, spec: Spec) -> str:
        return self._grid.scope(self.rank, spec)


class ByFleet(ByGrid):
    """Places parameters by fleet's topology."""

    def placement(self, spec: Spec) -> Placement:
        # Some trainers spread such experts over the data-parallel ranks without telling fleet.
        if spec.no_sync and self._grid.degree("ep") == 1 and self._grid.degree("dp") > 1:
            raise ValueError(
                f"Parameter '{spec.name}' has no_sync=True, but fleet has ep_degree=1, so the clip "
                "cannot tell which ranks hold different experts. Set ep_degree, or pass "
                "layout=paddle_moe.Layout(ep=...) or moe_group=... to the clip."
            )
        return super().placement(spec)


class ByMesh(Topology):
    """Places DistTensors by their placements, and takes any other tensor for replicated."""

    is_auto_parallel = True

    def __init__(self) -> None:
        super().__init__(process_groups.world())


class ByFlatPartitions(Topology):
    """Gives each rank its own partitions of the flat buffers of auto-parallel's fused ZeRO."""

    is_auto_parallel = True

    def placement(self, spec: Spec) -> Placement:
        return self._only_here


def topology_of(layout: Layout) -> Topology:
    topology = ByGrid(layout.grid, always_reduces=True)
    topology.layout = layout
    return topology


def find_topology(
    parameters: Callable[[], list[Any]],
    layout: Layout | None,
    moe_group: Group | None,
    verify: bool | None,
    optimizers_layout: Layout | None = None,
    are_partitions: bool = False,
) -> Topology:
    """Goes by a clip's arguments, a DistributedOptimizer's layout, the parameters, or fleet."""
    fleet = None if (hybrid := fleet_topology()) is None else fleet_grid(hybrid)
    if moe_group is not None and moe_group.nranks > 1:
        if fleet is not None and fleet.degree("pp") * fleet.degree("sharding") > 1:
            raise ValueError(
                f"Fleet has pp={fleet.degree('pp')} and sharding={fleet.degree('sharding')}, of "
                "which moe_group says nothing, so the norm would be a part's. Leave out moe_group."
            )
        return ByExpertGroup(moe_group)
    layout, checks, is_ours = (
        layout or optimizers_layout,
        verify is not False,
        bool(optimizers_layout),
    )
    listed = parameters() if not layout and dist.get_world_size() > 1 else []
    layout = layout or next((e for e in _layouts_of(listed) if _adds_to(fleet, e.grid)), None)
    if layout is not None:
        if fleet is not None:
            _require_fit(layout, fleet, zero_is_ours=is_ours)
        grid = layout.grid.without_zero() if is_ours and not are_partitions else layout.grid
        topology = ByGrid(grid, checks or is_ours)
        topology.layout = layout
    elif fleet is not None:
        topology = (ByFleet if moe_group is None else ByGrid)(fleet, checks)
    else:
        wrapped = next(filter(None, (records.read(each).data_parallel for each in listed)), None)
        is_asked = verify and dist.get_world_size() > 1
        group = (wrapped or (process_groups.world() if is_asked else None)) if checks else None
        return WithoutLayout(group, checks, wrapped is not None)
    topology.zero_is_fleets = fleet is not None and fleet.degree("sharding") > 1
    return topology


def _layouts_of(parameters: list[object]) -> Iterator[Layout]:
    """The layouts that parameters were sharded over, and then those they were reduced over."""
    yield from filter(None, (spec_of(each).layout for each in parameters))
    yield from (each.layout for each in (records.read(p).reduction for p in parameters) if each)


def _adds_to(fleet: Grid | None, grid: Grid) -> bool:
    axes = (axis for axis in ("tp", "pp", "ep") if grid.degree(axis) > 1)
    return fleet is None or any(grid.parts(axis) != fleet.parts(axis) for axis in axes)


def _require_fit(layout: Layout, fleet: Grid, zero_is_ours: bool) -> None:
    if fleet.is_pure_data_parallel:  # then only its DataParallel could do harm, which is watched
        return
    # Experts of the user's own are fine, as long as no optimizer of fleet's divides them up.
    may_add_experts = fleet.degree("ep") == fleet.degree("sharding") == 1
    axes = ("tp", "pp", "sharding") if may_add_experts else _PARALLEL_AXES
    for axis in axes[:2] if zero_is_ours else axes:
        ours, theirs = layout.grid.parts(axis), fleet.parts(axis)
        if ours == theirs:
            continue
        problem = f"{axis}={len(ours[0])}, but fleet has {axis}={len(theirs[0])}"
        if len(ours) == len(theirs):
            ranks = (list(grid.peers(axis, layout.rank)) for grid in (layout.grid, fleet))
            problem = "the {} ranks {}, but fleet has {}".format(axis, *ranks)
        if axis == "ep" and fleet.degree("ep") == 1:
            raise ValueError(
                f"The clip's layout has {problem}. Fleet's ZeRO would overwrite one rank's experts "
                "with another's. Use fleet's ep_degree, or sharding_degree=1."
            )
        raise ValueError(
            f"The clip's layout has {problem}. Give fleet the degrees that you want, and leave out "
            "layout or pass Layout.from_fleet()."
        )
