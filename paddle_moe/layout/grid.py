"""Maps each rank to its coordinates on the parallel axes, and a parameter to its replicas."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle_moe import _checks
from paddle_moe._paddle.fleet import expert_mesh
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.spec import Spec

Ranks = tuple[int, ...]


class Placement(NamedTuple):
    """Says which ranks hold this rank's shard of a parameter, and whether its gradient counts.

    `holders` are the ranks of this pipeline stage that have the same values. `copies` are those
    ranks again, in sets that have one copy of the gradient between them: single ranks, unless ZeRO
    partitions it. For a weight that every stage has, they take in the other stages' too. The first
    set stands for all. `counts` says whether this rank's gradient enters the norm.
    """

    holders: Ranks
    copies: tuple[Ranks, ...]
    counts: bool

    @classmethod
    def of_whole_replicas(cls, holders: Ranks, rank: int) -> "Placement":
        return cls(holders, tuple((each,) for each in holders), (rank,) == holders[:1])


class Place(NamedTuple):
    """Holds one rank's coordinates on the parallel axes."""

    pp: int
    dp: int
    tp: int
    expert_dp: int  # which replica of its experts a rank holds
    ep: int
    expert_tp: int
    # Ranks with the same number split the gradients that they have in common between them.
    zero: int
    expert_zero: int


# The ranks of an axis are those that agree on these.
_FIXED = {
    "tp": ("pp", "dp"),
    "dp": ("pp", "tp"),
    "pp": ("dp", "tp"),
    "ep": ("pp", "expert_dp", "expert_tp"),
    "expert_tp": ("pp", "expert_dp", "ep"),
    "expert_dp": ("pp", "ep", "expert_tp"),
    "sharding": ("zero",),
    "stage": ("pp",),
    "expert_replicas": ("pp", "ep"),
}
AXES = tuple(_FIXED)


class Grid:
    """Holds every rank's coordinates, and gives the ranks along each axis without communication."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = tuple(places)
        self._replicas: dict[tuple[str, int], tuple[Ranks, ...]] = {}
        self._peers: dict[str, dict[int, tuple[int, ...]]] = {}
        for axis, fixed in _FIXED.items():
            parts = defaultdict(list)
            for rank, place in enumerate(places):
                parts[tuple(getattr(place, name) for name in fixed)].append(rank)
            self._peers[axis] = {r: part for part in map(tuple, parts.values()) for r in part}

    @classmethod
    def of_degrees(
        cls, world: int, tp: int, pp: int, ep: int, expert_tp: int, sharding: int
    ) -> "Grid":
        if world % (tp * pp):
            raise ValueError(
                f"tp={tp} times pp={pp} does not divide the world size of {world}. Make their "
                f"product {_checks.divisors(world)}, or launch a multiple of {tp * pp} ranks "
                "with paddle.distributed.launch."
            )
        stage = world // pp
        if stage % (ep * expert_tp):
            raise ValueError(
                f"ep={ep} times expert_tp={expert_tp} does not divide the {stage} rank(s) of a "
                f"pipeline stage. Make their product {_checks.divisors(stage)}. expert_tp "
                "defaults to tp; pass expert_tp=1 to keep each expert whole."
            )
        dp = stage // tp
        if dp % sharding:
            raise ValueError(
                f"sharding={sharding} does not divide dp={dp}. Use {_checks.divisors(dp)}."
            )
        places = []
        for rank in range(world):
            pp_rank, inside = divmod(rank, stage)
            dp_rank, tp_rank = divmod(inside, tp)
            expert_dp_rank, among_experts = divmod(inside, ep * expert_tp)
            zero = rank - dp_rank % sharding * tp
            experts = (expert_dp_rank, *divmod(among_experts, expert_tp))
            places.append(Place(pp_rank, dp_rank, tp_rank, *experts, zero, zero))
        return cls(places)

    def without_zero(self) -> "Grid":
        """The same, for gradients that every rank has whole."""
        return Grid([at._replace(zero=r, expert_zero=r) for r, at in enumerate(self.places)])

    def peers(self, axis: str, rank: int) -> tuple[int, ...]:
        return self._peers[axis][rank]

    def parts(self, axis: str) -> list[tuple[int, ...]]:
        return sorted({part[0]: part for part in self._peers[axis].values()}.values())

    def degree(self, axis: str) -> int:
        return len(self.peers(axis, 0))

    @property
    def is_pure_data_parallel(self) -> bool:
        return all(self.degree(axis) == 1 for axis in ("tp", "pp", "ep", "expert_tp", "sharding"))

    def holders(self, rank: int, spec: Spec) -> Ranks:
        """The ranks of this stage whose values of such a parameter are the same as `rank`'s."""
        return self.peers(spec.replica_axis, rank)

    def scope(self, rank: int, spec: Spec) -> str:
        """The same for the ranks of a stage that hold shards or replicas of one whole tensor."""
        at = self.places[rank]
        within = f"ep {at.ep}" if spec.expert else f"tp {at.tp}" if spec.expert_over_tp else ""
        return f"stage {at.pp}:{within}"

    def zero_parts(self, expert: bool) -> list[Ranks]:
        """The sets of ranks that partition a dense parameter, or an expert's, between them."""
        if not expert:
            return self.parts("sharding")
        parts = defaultdict(list)
        for rank, at in enumerate(self.places):
            parts[at.pp, at.ep, at.expert_tp, at.expert_zero].append(rank)
        return list(map(tuple, parts.values()))

    def same_partition_parts(self, expert: bool) -> list[Ranks] | None:
        """The sets of replicas with the same ZeRO partition, or None if ZeRO groups are uneven."""
        axis, zero_parts = "expert_dp" if expert else "dp", self.zero_parts(expert)
        if len(set(map(len, zero_parts))) > 1:
            return None
        parts = defaultdict(list)
        for part in zero_parts:
            for index, rank in enumerate(part):
                parts[self.peers(axis, rank)[0], index].append(rank)
        return [tuple(sorted(part)) for part in parts.values()]

    def placement(self, rank: int, spec: Spec) -> Placement:
        copies = self._replicas_in_stage(rank, spec)
        if spec.on_every_stage:
            stages = self.peers("pp", rank)
            copies = tuple(each for peer in stages for each in self._replicas_in_stage(peer, spec))
        return Placement(self.holders(rank, spec), copies, spec.enters_norm and rank in copies[0])

    def _replicas_in_stage(self, rank: int, spec: Spec) -> tuple[Ranks, ...]:
        holders = self.holders(rank, spec)
        key = (spec.replica_axis, holders[0])
        if key not in self._replicas:
            by_zero_group = defaultdict(list)
            for holder in holders:
                at = self.places[holder]
                zero_group = (at.expert_zero, at.expert_tp) if spec.expert else at.zero
                by_zero_group[zero_group].append(holder)
            self._replicas[key] = tuple(map(tuple, by_zero_group.values()))
        return self._replicas[key]


_ZERO_AXES = {"sharding", "moe_sharding", "dense_sharding", "context"}


def fleet_grid(topology: Any) -> Grid:
    dense_mesh = topology.topology()
    experts = expert_mesh(topology)
    places = []
    seen: Counter[tuple[int, int]] = Counter()
    first_of_zero: dict[tuple[int, ...], int] = {}
    for rank in range(dense_mesh.world_size()):
        at = dense_mesh.get_coord(rank)._asdict()
        pp, tp = at["pipe"], at["model"]
        dp = seen[pp, tp]
        seen[pp, tp] += 1
        outside_zero = tuple(index for axis, index in at.items() if axis not in _ZERO_AXES)
        zero = first_of_zero.setdefault(outside_zero, rank)
        if experts is None:
            places.append(Place(pp, dp, tp, dp, 0, tp, zero, zero))
        else:
            # Fleet keeps experts whole, and shards their gradients over all of their replicas.
            expert = experts.get_coord(rank)
            places.append(Place(pp, dp, tp, expert.moe_sharding, expert.expert, 0, zero, 0))
    return Grid(places)


def fleet_groups(topology: Any) -> dict[str, Group]:
    """Fleet's groups that may serve an axis. They do if they have its ranks."""
    groups = {
        "tp": topology.get_model_parallel_group(),
        "pp": topology.get_pipe_parallel_group(),
        "dp": topology.get_data_parallel_group(),
        "sharding": topology.get_sharding_parallel_group(),
    }
    if expert_mesh(topology) is not None:
        groups["ep"] = topology.get_expert_parallel_group()
        groups["expert_dp"] = topology.get_moe_sharding_parallel_group()
    return groups
