"""Who holds what, as a clip learns it: from a layout, fleet, an expert group or a mesh."""

from collections.abc import Iterator
from zlib import crc32

import paddle.distributed as dist

from paddle_moe._paddle.fleet import fleet_topology
from paddle_moe.clip.gradients import Gradients
from paddle_moe.clip.options import Options
from paddle_moe.comm import process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.interop import data_parallel
from paddle_moe.layout.fleet_grid import fleet_grid
from paddle_moe.layout.grid import Grid
from paddle_moe.layout.layout import Layout, require_same_cut
from paddle_moe.layout.placement import Placement, Ranks
from paddle_moe.layout.spec import Spec, spec_of
from paddle_moe.reduce import tracking

_CUTS = ("tp", "pp", "ep", "expert_tp", "sharding")


class Ownership:
    """Who holds what: here, all of `group` have copies. With no group, nothing is added up."""

    has_only_copies = False
    layout: Layout | None = None
    zero_is_fleets = False

    def __init__(self, group: Group | None = None) -> None:
        self.group = group
        self.rank: int = dist.get_rank()
        self._everywhere = Placement.of_whole_copies(
            (self.rank,) if group is None else tuple(group.ranks), self.rank
        )
        self._only_here = Placement.of_whole_copies((self.rank,), self.rank)

    def __str__(self) -> str:
        """The same on all ranks that go by the same thing."""
        return type(self).__name__

    def peers(self, axis: str) -> Ranks:
        return (self.rank,)

    @property
    def uses_zero(self) -> bool:
        return len(self.peers("sharding")) > 1

    def with_whole_gradients(self) -> "Ownership":
        return self

    def placement(self, spec: Spec) -> Placement:
        return self._everywhere

    def ranks_with_other_values(self, placement: Placement, ranks: set[int]) -> set[int]:
        return ranks - set(placement.holders)

    def scope(self, spec: Spec) -> str:
        """The same for the ranks that hold pieces or copies of one whole tensor."""
        return "everywhere"


def _unplaceable(spec: Spec, problem: str) -> ValueError:
    return ValueError(
        f"Parameter '{spec.name}' is marked as differing between ranks, but the clip {problem}. "
        "Pass layout=paddle_moe.Layout(...) to the clip."
    )


class WithoutLayout(Ownership):
    has_only_copies = True

    def __init__(self, group: Group | None, checks: bool, is_wrapped: bool = False) -> None:
        super().__init__(group)
        self._checks, self._is_wrapped = checks and dist.get_world_size() > 1, is_wrapped

    def placement(self, spec: Spec) -> Placement:
        are_copies = spec.all_experts or (self._is_wrapped and not spec.no_sync)
        if self._checks and (spec.split or (spec.expert and not are_copies)):
            raise _unplaceable(spec, "has no layout, so it would measure one rank's part alone")
        return self._everywhere


class ByExpertGroup(Ownership):
    """Experts differ over the group, and all else is the same on all of its ranks."""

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

    def scope(self, spec: Spec) -> str:
        return f":rank {self.rank}" if spec.expert else "everywhere"


class ByGrid(Ownership):
    def __init__(self, grid: Grid, always_reduces: bool) -> None:
        needs_others = not grid.is_pure_data_parallel or (always_reduces and len(grid.places) > 1)
        super().__init__(process_groups.world() if needs_others else None)
        self._grid, self.has_only_copies = grid, grid.is_pure_data_parallel

    def __str__(self) -> str:
        degrees = (f"{axis}={self._grid.degree(axis)}" for axis in _CUTS)
        return f"{', '.join(degrees)} (order of ranks {crc32(repr(self._grid.places).encode()):x})"

    def peers(self, axis: str) -> Ranks:
        return self._grid.peers(axis, self.rank)

    def with_whole_gradients(self) -> Ownership:
        whole = type(self)(self._grid.without_zero(), always_reduces=True)
        whole.layout = self.layout
        return whole

    def placement(self, spec: Spec) -> Placement:
        require_same_cut(spec, self._grid, "the clip")
        placement = self._grid.placement(self.rank, spec)
        if self.group is None:  # so each rank measures its own copy
            return placement._replace(counts=True)
        return placement

    def scope(self, spec: Spec) -> str:
        return self._grid.scope(self.rank, spec)


class ByFleet(ByGrid):
    def placement(self, spec: Spec) -> Placement:
        # Some trainers spread such experts over the data-parallel ranks without telling fleet.
        if spec.no_sync and self._grid.degree("ep") == 1 and self._grid.degree("dp") > 1:
            raise ValueError(
                f"Parameter '{spec.name}' is marked no_sync, but fleet has ep_degree=1, so the "
                "clip cannot tell which ranks hold different experts. Set ep_degree, or pass "
                "layout=paddle_moe.Layout(ep=...) or moe_group=... to the clip."
            )
        return super().placement(spec)


class ByMesh(Ownership):
    """Auto-parallel: placements say who owns a DistTensor, and any other tensor is replicated."""

    def __init__(self) -> None:
        super().__init__(process_groups.world())


class BySlices(Ownership):
    """Auto-parallel's fused ZeRO: each rank of the group has its own slices of flat buffers."""

    def placement(self, spec: Spec) -> Placement:
        return self._only_here


def find_ownership(options: Options, gradients: Gradients) -> Ownership:
    """Finds who holds what from the clip's arguments, its caller, its parameters or fleet."""
    topology, call, moe_group = fleet_topology(), gradients.call, options.moe_group
    fleet, told = None if topology is None else fleet_grid(topology), call and call.layout
    if moe_group is not None and moe_group.nranks > 1:
        if fleet is not None and fleet.degree("pp") * fleet.degree("sharding") > 1:
            raise ValueError(
                f"Fleet has pp={fleet.degree('pp')} and sharding={fleet.degree('sharding')}, of "
                "which moe_group says nothing, so the norm would be a part's. Leave out moe_group."
            )
        return ByExpertGroup(moe_group)
    layout, checks = options.layout or told, options.verify is not False
    parameters = gradients.known_parameters() if not layout and dist.get_world_size() > 1 else []
    layout = layout or next((e for e in _layouts_of(parameters) if _adds_to(fleet, e.grid)), None)
    if layout is not None:
        if fleet is not None:
            _require_fit(layout, fleet, zero_is_ours=bool(told))
        is_whole = call is not None and told and not call.are_slices
        ownership = ByGrid(
            layout.grid.without_zero() if is_whole else layout.grid, checks or bool(told)
        )
        ownership.layout = layout
    elif fleet is not None:
        ownership = (ByFleet if moe_group is None else ByGrid)(fleet, checks)
    else:
        wrapped = next(filter(None, map(data_parallel.wrapped.get, parameters)), None)
        is_asked = options.verify and dist.get_world_size() > 1
        group = (wrapped or (process_groups.world() if is_asked else None)) if checks else None
        return WithoutLayout(group, checks, wrapped is not None)
    ownership.zero_is_fleets = fleet is not None and fleet.degree("sharding") > 1
    return ownership


def _layouts_of(parameters: list[object]) -> Iterator[Layout]:
    """The layouts that parameters were sharded over, and then those they were reduced over."""
    yield from filter(None, (spec_of(each).layout for each in parameters))
    yield from (each.layout for each in map(tracking.reductions.get, parameters) if each)


def _adds_to(fleet: Grid | None, grid: Grid) -> bool:
    axes = (axis for axis in ("tp", "pp", "ep") if grid.degree(axis) > 1)
    return fleet is None or any(grid.parts(axis) != fleet.parts(axis) for axis in axes)


def _require_fit(layout: Layout, fleet: Grid, zero_is_ours: bool) -> None:
    if fleet.is_pure_data_parallel:  # then only its DataParallel could do harm, which is watched
        return
    # Experts of the user's own are fine, as long as no optimizer of fleet's divides them up.
    may_add_experts = fleet.degree("ep") == fleet.degree("sharding") == 1
    axes = ("tp", "pp", "sharding") if may_add_experts else _CUTS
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
