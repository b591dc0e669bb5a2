"""Works out once, for a list of parameters, which gradients are reduced over which ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import gradient_of
from paddle_moe.comm import collectives, handshake
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.layout import Layout, require_same_sharding
from paddle_moe.layout.names import named
from paddle_moe.layout.plan import Listed, ParallelPlan
from paddle_moe.layout.spec import SUM_AXES, Spec, spec_of
from paddle_moe.layout.topology import topology_of

Mask = NDArray[np.bool_]  # by position
_NUMBERS_BYTES = 24  # of a handshake: the two parts of the weights' checksum, and the rate
_numbers = count(handshake.NO_PLAN + 1)


class _Details(NamedTuple):
    """Tells the other ranks how a parameter is reduced, as its `details` in the parallel plan."""

    sum_axis: str
    tp_axis: str  # the ranks that average it, if it is neither a shard nor summed over tp
    is_float64: bool
    is_summed_by_fleet: bool


class Member(NamedTuple):
    """Describes one parameter of a ReduceGroup."""

    position: int | None  # None on a stage that has no copy of a tied weight
    size: int
    wire: str  # bf16 and fp16 are summed in float32: the sum may overflow where the mean does not


@dataclass
class ReduceGroup:
    """Lists the parameters that the ranks of one process group reduce together."""

    members: list[Member]
    group: Group
    peers: Sequence[int]  # the ranks whose gradients end up in them
    lists: dict[int, list[Listed]] = field(default_factory=dict)  # its members on those, by rank

    @property
    def positions(self) -> list[int]:
        return [each.position for each in self.members if each.position is not None]


def as_list(parameters: Any) -> Any:
    """Returns the parameters as a list, unread. `named` raises for what is no collection."""
    if isinstance(parameters, paddle.nn.Layer):
        return list(parameters.named_parameters())
    if isinstance(parameters, Mapping):
        return list(parameters.items())
    is_collection = hasattr(parameters, "__iter__") and not isinstance(
        parameters, str | bytes | Tensor
    )
    return list(parameters) if is_collection and type(parameters) is not list else parameters


class ReducePlan:
    """Says which gradients are reduced with whom. Every rank makes it, and all raise together.

    A position is a parameter's first place in the list. The plan keeps no parameter alive.
    """

    def __init__(
        self, given: Any, layout: Layout, user: str, check: Callable[[Tensor], object]
    ) -> None:
        self.number, self.layout = next(_numbers), layout
        with collectives.failing_together(layout.world):
            listed = [each for _, each in named(given)]
            trainable = {id(each): each for each in listed if not each.stop_gradient}
            self.parameters = ops.ParameterList(given)
            positions = {
                id(self.parameters[position]): position for position in reversed(range(len(given)))
            }
            self.specs = {positions[key]: spec_of(each) for key, each in trainable.items()}
            for position, spec in self.specs.items():
                check(self.parameters[position])
                require_same_sharding(spec, layout.grid, user)
        self.ids = frozenset(trainable)
        self.is_member = np.zeros(len(given), bool)
        self.is_member[list(self.specs)] = True

        specs = list(map(spec_of, listed))
        details = list(map(_details_of, listed, specs))
        self.parallel = ParallelPlan(specs, topology_of(layout), details=details)
        self._positions = [positions[id(each)] for each in listed]
        # By position, a parameter's place in the parallel plan, which lists each only once.
        self.places = {position: place for place, position in enumerate(self._positions)}
        self._mismatch = ""
        self.sums = {axis: self._group("sum_axis", axis, layout.groups[axis]) for axis in SUM_AXES}
        tp_groups = {"stage": layout.tp_group, "expert_replicas": layout.expert_tp_group}
        self.tp_replicas = [
            self._group("tp_axis", *e) for e in tp_groups.items() if e[1].nranks > 1
        ]
        self.tied = self._tied_group()
        error = ValueError(self._mismatch) if self._mismatch else None
        collectives.raise_together(error, layout.world)
        self._agree_on_bits([*self.sums.values(), *self.tp_replicas, self.tied])

    def members(self, which: Mask | None = None) -> list[Tensor]:
        chosen = self.is_member if which is None else self.is_member & which
        return self.parameters.selected(chosen.tobytes())

    def changes(self, given: Any) -> list[int] | None:
        """The positions with other attributes now, or None if it does not fit these parameters."""
        changed = self.parameters.changes(given) if type(given) is list else None
        for position in changed or ():
            if (
                position in self.specs
                and spec_of(self.parameters[position]) != self.specs[position]
            ):
                self.number = handshake.NO_PLAN
        return None if self.number == handshake.NO_PLAN else changed

    def agree(
        self, has_gradient: Mask, flags: int, numbers: Sequence[float]
    ) -> tuple[int, Mask, NDArray[np.float64]] | None:
        """The step's handshake. It returns None if the ranks' plans differ.

        Otherwise it gives any rank's flags, which parameters get a gradient, and all `numbers`.
        """
        if self.layout.world_size == 1:
            return flags, has_gradient & self.is_member, np.array([numbers])
        bits = np.packbits(np.append(has_gradient, False)[self._bit_positions])
        content = np.array(numbers, np.float64).tobytes() + bits.tobytes()
        if (answer := handshake.exchange(self.number, flags, content)) is None:
            return None
        flags, rows = answer
        merged = np.concatenate(
            [np.bitwise_or.reduce(rows[at], axis=0) for at in self._peers_bytes]
        )
        anywhere = np.zeros(len(has_gradient) + 1, bool)
        anywhere[self._bit_positions[np.unpackbits(merged).view(bool)]] = True
        return flags, anywhere[:-1], rows[:, :_NUMBERS_BYTES].copy().view(np.float64)

    def share(self, position: int) -> float:
        """The factor that makes a reduced gradient a local one that would reduce to the same."""
        group = self.sums[self.specs[position].sum_axis].group
        return self.layout.dp / (group.nranks * self.stages.get(position, 1))

    def _group(self, detail: str, axis: str, group: Group) -> ReduceGroup:
        """The parameters that have this axis as that detail, on the ranks along it."""

        def belongs(each: Listed) -> bool:
            return not each.is_frozen and getattr(_Details(*each.details), detail) == axis

        peers = self.layout.groups[axis].ranks
        lists = {r: list(filter(belongs, e)) for r, e in self.parallel.lists(peers).items()}
        for rank, theirs in lists.items():
            if [each.shape for each in theirs] != [each.shape for each in lists[peers[0]]]:
                self._mismatch = self._mismatch or (
                    f"Ranks {peers[0]} and {rank} should hold replicas of the same parameters, but "
                    f"list {len(lists[peers[0]])} and {len(theirs)} of them, or of different "
                    "shapes. Pass the same ones in the same order, and check their attributes "
                    "with describe()."
                )
                return ReduceGroup([], group, peers)
        positions = compress(self._positions, map(belongs, self.parallel.listed))
        return ReduceGroup(
            list(map(_member, positions, zip(*lists.values(), strict=True))), group, peers, lists
        )

    def _tied_group(self) -> ReduceGroup:
        """The weights that we sum across pipeline stages, in the same order on all of those."""
        layout, members = self.layout, []
        self.ties: list[tuple[int | None, list[int]]] = []  # a position, and the stages
        ours = [
            tie
            for tie in self.parallel.ties
            if not any(_Details(*each.details).is_summed_by_fleet for each in tie.copies.values())
        ]
        if layout.pp > 1:
            self.parallel.require_valid_ties(ours)
        for copies, place in ours:
            if len(copies) > 1 and not any(each.is_frozen for each in copies.values()):
                position = None if place is None else self._positions[place]
                members.append(_member(position, list(copies.values())))
                self.ties.append((position, list(copies)))
        self.stages = {at: len(stages) for at, stages in self.ties if at is not None}
        peers = [rank for rank, at in enumerate(layout.grid.places) if at.tp == layout.tp_rank]
        return ReduceGroup(members, layout.pp_group, peers)

    def _agree_on_bits(self, groups: list[ReduceGroup]) -> None:
        """Lays out the handshake: a bit for each member, in whole bytes for each group."""
        sizes = [-(-len(each.members) // 8) for each in groups]
        everyone = np.array(collectives.all_gather_json(sizes, self.layout.world))
        handshake.make_room(_NUMBERS_BYTES + int(everyone.sum(1).max()))
        starts, self._peers_bytes = _NUMBERS_BYTES + everyone.cumsum(1) - everyone, []
        bit_positions = []
        for index, (group, size) in enumerate(zip(groups, sizes, strict=True)):
            peers = np.array(group.peers)[:, None]
            self._peers_bytes.append((peers, starts[peers, index] + np.arange(size)))
            bit_positions += [
                -1 if each.position is None else each.position for each in group.members
            ]
            bit_positions += [-1] * (8 * size - len(group.members))
        self._bit_positions = np.array(bit_positions, np.int64)


def _details_of(parameter: Tensor, spec: Spec) -> _Details:
    types = (getattr(each, "dtype", None) for each in (parameter, gradient_of(parameter)))
    tp_axis = "" if spec.split or spec.sequence_parallel else spec.replica_axis
    return _Details(spec.sum_axis, tp_axis, paddle.float64 in types, bool(spec.fleets_sums))


def _member(position: int | None, on_ranks: Sequence[Listed]) -> Member:
    is_wide = any(_Details(*each.details).is_float64 for each in on_ranks)
    return Member(position, math.prod(on_ranks[0].shape), "float64" if is_wide else "float32")
