"""Defines the public Layout: a job's parallel degrees and their process groups."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from zlib import crc32

import paddle.distributed as dist
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.fleet import fleet_topology
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.grid import AXES, Grid, Place, Placement, fleet_grid, fleet_groups
from paddle_moe.layout.spec import Spec, spec_of

on_creation: list[Callable[[], None]] = []  # by which `interop` starts to watch Paddle


class Layout:
    """Holds a job's parallel degrees and process groups. Every rank must make the same one.

    The data-parallel degree `dp` is the world size divided by `tp * pp`. `tp` varies fastest among
    the ranks, then `dp`, then `pp`. Experts divide each pipeline stage again: `expert_tp` varies
    fastest, then `ep`, then `expert_dp`, which counts an expert's replicas.

    `sharding` is the ZeRO degree, named after fleet's `sharding_degree`, and varies fastest inside
    `dp`. An expert's state is partitioned only among its replicas in one ZeRO group.
    `DistributedOptimizer` or fleet's optimizer does the partitioning. Under any other optimizer,
    gradients and state stay whole.

    Under fleet, a layout must have fleet's ranks on `tp`, `pp` and `sharding`, unless fleet is
    purely data parallel. It may add `ep` where fleet has none, and `sync_gradients` then reduces
    the experts. That raises under fleet's ZeRO, `tp` or `pp`, where fleet's optimizer would mix the
    gradients of different experts.

    Args:
        tp: The tensor-parallel degree.
        pp: The pipeline-parallel degree.
        ep: The expert-parallel degree.
        expert_tp: The tensor-parallel degree inside an expert, by default `tp`.
        sharding: The ZeRO degree, which must divide `dp`.

    Attributes:
        world: The process group of all ranks.
        dp: The data-parallel degree. The other axes' degrees are `tp`, `pp`, `ep`, `expert_tp`,
            `expert_dp` and `sharding`.
        dp_rank: This rank's index on `dp`, which says what part of the batch it reads. Every axis
            has such an index, as in `tp_rank` and `expert_dp_rank`.
        dp_group: This rank's process group on `dp`. Every axis has one, as in `ep_group`.

    Raises:
        ValueError: The degrees do not divide the world size, or differ between ranks.

    Examples:
        >>> layout = Layout()
        >>> layout.tp, layout.tp_rank, layout.tp_group.nranks
        (1, 0, 1)
    """

    def __init__(
        self,
        tp: int = 1,
        pp: int = 1,
        ep: int = 1,
        expert_tp: int | None = None,
        sharding: int = 1,
    ) -> None:
        asked = {"tp": tp, "pp": pp, "ep": ep, "sharding": sharding}
        asked["expert_tp"] = tp if expert_tp is None else expert_tp
        world = process_groups.world()
        with collectives.failing_together(world):
            degrees = {name: _checks.integer(name, degree) for name, degree in asked.items()}
            grid = Grid.of_degrees(world.nranks, **degrees)
        everyone = collectives.all_gather_json(degrees, world)
        for rank, theirs in enumerate(everyone):
            if theirs != everyone[0]:
                raise ValueError(
                    f"Rank 0 asks for the layout {everyone[0]}, but rank {rank} for {theirs}. "
                    "Give every rank the same degrees."
                )
        self._make_groups(grid, {})

    @classmethod
    def from_fleet(cls) -> "Layout":
        """Returns the layout of `fleet.init`. Its `dp` includes fleet's `sharding` and `sep` axes.

        Raises:
            RuntimeError: There are several ranks, and `fleet.init` has not run.
        """
        topology = fleet_topology()
        if topology is None:
            if dist.get_world_size() == 1:
                return cls()
            raise RuntimeError("Fleet has no topology yet. Call fleet.init(is_collective=True).")
        return cls.of_grid(fleet_grid(topology), fleet_groups(topology))

    @classmethod
    def from_groups(
        cls,
        *,
        tp_group: Group | None = None,
        pp_group: Group | None = None,
        dp_group: Group | None = None,
        ep_group: Group | None = None,
        expert_tp_group: Group | None = None,
        sharding_group: Group | None = None,
    ) -> "Layout":
        """Makes a layout of your own process groups, in any order of ranks, and adds the others.

        Every rank must call it. A group that you leave out has one rank, with two exceptions.
        `dp_group` takes the ranks that `tp` and `pp` leave, and `expert_tp_group` is `tp_group`
        unless `ep_group` shares ranks with that.

        Args:
            tp_group, pp_group, dp_group, ep_group, expert_tp_group, sharding_group: This rank's
                process group on each axis.

        Returns:
            The layout.

        Raises:
            ValueError: A group lacks this rank, or the groups do not form a grid.
        """
        given = {"tp": tp_group, "pp": pp_group, "dp": dp_group, "ep": ep_group}
        given |= {"expert_tp": expert_tp_group, "sharding": sharding_group}
        groups = {axis: group for axis, group in given.items() if group is not None}
        world, rank = process_groups.world(), dist.get_rank()
        with collectives.failing_together(world):
            for axis, group in groups.items():
                _checks.instance(f"{axis}_group", group, Group, "a paddle.distributed group")
                if rank not in group.ranks:
                    raise ValueError(
                        f"{axis}_group has the ranks {group.ranks}, without this one, {rank}. "
                        "Give each rank the group that it belongs to."
                    )
        members = {axis: sorted(group.ranks) for axis, group in groups.items()}
        return cls.of_grid(_grid_of_groups(collectives.all_gather_json(members, world)), groups)

    @classmethod
    def of_grid(cls, grid: Grid, adopted: dict[str, Group]) -> "Layout":
        layout = cls.__new__(cls)
        cls._make_groups(layout, grid, adopted)
        return layout

    def _make_groups(self, grid: Grid, adopted: dict[str, Group]) -> None:
        for listener in on_creation:
            listener()
        self.grid = grid
        self.rank: int = dist.get_rank()
        self.world_size = len(grid.places)
        self.world = process_groups.world()  # the group of all ranks
        self.groups: dict[str, Group] = {}
        for axis in AXES:
            group = adopted.get(axis)
            fits = group is not None and tuple(group.ranks) == grid.peers(axis, self.rank)
            usable = fits and grid.degree(axis) > 1
            self.groups[axis] = group if usable else process_groups.split(grid.parts(axis))

        def along(axis: str) -> tuple[int, int, Group]:
            peers = grid.peers(axis, self.rank)
            return len(peers), peers.index(self.rank), self.groups[axis]

        self.dp, self.dp_rank, self.dp_group = along("dp")
        self.tp, self.tp_rank, self.tp_group = along("tp")
        self.pp, self.pp_rank, self.pp_group = along("pp")
        self.ep, self.ep_rank, self.ep_group = along("ep")
        self.expert_tp, self.expert_tp_rank, self.expert_tp_group = along("expert_tp")
        self.expert_dp, self.expert_dp_rank, self.expert_dp_group = along("expert_dp")
        self.sharding, self.sharding_rank, self.sharding_group = along("sharding")

    def placement(self, parameter: Tensor) -> Placement:
        """Says which ranks hold this rank's shard of a parameter. It does not communicate.

        The answer follows from the parameter's attributes. Our layers, fleet's and PaddleFormers'
        set them, and you set them on a layer that you shard by hand:

        - `is_distributed` means a shard over `tp`, or in an expert over `expert_tp`. Without it,
          each of those ranks has a replica.
        - `is_expert`, `expert` or `is_moe_param` means that it differs between the `ep` ranks.
          `group_name` may name its group of experts.
        - `no_sync` means the same, and also makes `DataParallel` and fleet leave it alone. Under
          those, set this one, as `declare_experts` does.
        - `is_stacked` means that its first axis counts experts, which AdaGC and `gradient_norms`
          take as separate tensors.
        - `sequence_parallel` means a replica whose gradient is a partial sum over `tp`, since each
          rank applies it to its own tokens or heads.
        - `is_firstly_shared` means a weight that is tied across pipeline stages. Set it to True on
          the first replica, and to False on the others, which are clipped but not counted.
        - `is_gate` and `is_norm` label the weights of routers and normalization layers.
        - `need_clip=False` means that it is neither counted in the norm nor clipped.
        - `need_clip="pp_non_distributed"` is ERNIE's value for a weight with the same gradient on
          every stage. It counts once.
        - `mp_moe` is PaddleFormers' attribute for experts that are spread over `tp`. They count as
          shards, under the label "expert".

        A weight that fleet's `PipelineLayer` ties with `SharedLayerDesc` needs no attribute. The
        clip learns of the tie when the pipeline runs after the clip was made, when `train_batch`
        steps, or from `TrainerMixin`. If it has seen no pipeline, its first step raises for two
        stages' weights with the same values and the same gradient. Then set `is_firstly_shared` as
        above, or, if they are not tied, to True on the first alone.

        Args:
            parameter: A parameter, whose attributes say how it is sharded.

        Returns:
            A named tuple. `holders` are the ranks of this stage with the same values. `copies`
            groups those ranks into sets that hold one whole gradient together, which are single
            ranks unless ZeRO partitions it. `counts` says whether this rank's gradient enters the
            norm.

        Examples:
            >>> Layout().placement(paddle.create_parameter([2], "float32"))
            Placement(holders=(0,), copies=((0,),), counts=True)
        """
        _checks.instance("parameter", parameter, Tensor, "a parameter")
        return self.grid.placement(self.rank, spec_of(parameter))

    def __repr__(self) -> str:
        return (
            f"Layout(tp={self.tp}, pp={self.pp}, ep={self.ep}, expert_tp={self.expert_tp}, "
            f"sharding={self.sharding}) with dp={self.dp} on {self.world_size} rank(s)"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self  # groups cannot be copied, and a copy of a model belongs to the same ranks


def require_layout(layout: object) -> None:
    _checks.instance("layout", layout, Layout, "a paddle_moe.Layout")


def world_of(layout: Layout | None) -> Group:
    """The ranks that call a model together. Without a layout, each is on its own."""
    return process_groups.alone() if layout is None else layout.world


def common_layout(own: Layout | None) -> Layout:
    """The layout that some ranks know of, or else fleet's, or else plain data parallelism."""
    found = collectives.all_gather_distinct(own and own.grid.places, process_groups.world())
    known = [(ranks, places) for ranks, places in found if places]
    if len(known) > 1:
        raise ValueError(
            f"Ranks {known[0][0][0]} and {known[1][0][0]} go by different layouts. "
            "Give every rank the same one."
        )
    if not known:
        return Layout() if fleet_topology() is None else Layout.from_fleet()
    if own is not None and len(found) == 1:
        return own
    return Layout.of_grid(Grid([Place(*each) for each in known[0][1]]), {})


def signature(layout: Layout) -> str:
    """The same for layouts that put every rank in the same place."""
    return f"{layout}, order {crc32(repr(layout.grid.places).encode()):08x}"


def require_same_sharding(spec: Spec, grid: Grid, user: str) -> None:
    """Raises for a parameter that was sharded over one layout, and is now used with another."""
    own: Layout | None = spec.layout
    if own is not None and own.grid.holders(own.rank, spec) != grid.holders(own.rank, spec):
        raise ValueError(
            f"Parameter '{spec.name}' was sharded over {own}, but {user} goes by another layout, "
            f"with tp={grid.degree('tp')} and ep={grid.degree('ep')}. Give it the model's layout."
        )


def _grid_of_groups(members_by_rank: list[dict[str, list[int]]]) -> Grid:
    """Runs alike on every rank, so that all of them raise if the groups do not fit together."""
    places = []
    seen: Counter[tuple[Any, ...]] = Counter()
    for rank, members in enumerate(members_by_rank):
        tp, pp, ep, zero = (members.get(axis, [rank]) for axis in ("tp", "pp", "ep", "sharding"))
        expert_tp = members.get("expert_tp", tp if set(tp) & set(ep) == {rank} else [rank])
        dense = (pp.index(rank), tp.index(rank))
        expert = (pp.index(rank), ep.index(rank), expert_tp.index(rank))
        places.append(
            Place(dense[0], seen[dense], dense[1], seen[expert], *expert[1:], zero[0], zero[0])
        )
        seen.update([dense, expert])
    grid = Grid(places)
    for rank, members in enumerate(members_by_rank):
        problems = [
            f"{axis}_group has the ranks {ranks}, where the other groups call for "
            f"{list(grid.peers(axis, rank))}"
            for axis, ranks in members.items()
            if tuple(ranks) != grid.peers(axis, rank)
        ]
        if members.keys() != members_by_rank[0].keys():
            problems.append(f"the groups given are {list(members)}, unlike on rank 0")
        if not set(grid.peers("sharding", rank)) <= set(grid.peers("dp", rank)):
            problems.append("sharding_group reaches outside the data-parallel group")
        problems += [
            f"{axis} has {len(grid.peers(axis, rank))} rank(s), but {grid.degree(axis)} on rank 0"
            for axis in AXES
            if len(grid.peers(axis, rank)) != grid.degree(axis)
        ]
        if problems:
            raise ValueError(
                f"The groups do not form a grid: on rank {rank}, {problems[0]}. "
                "Check them, or let Layout(tp=..., ep=...) make them."
            )
    return grid
