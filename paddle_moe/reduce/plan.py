"""What ranks agree on once for a list of parameters: which are reduced together, and how."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import gradient_of
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.layout import Layout, require_same_cut
from paddle_moe.layout.names import named
from paddle_moe.layout.spec import SUM_AXES, spec_of
from paddle_moe.layout.ties import find_ties
from paddle_moe.reduce import handshake

Mask = NDArray[np.bool_]  # by position
_numbers = itertools.count(handshake.NO_PLAN + 1)


class Member(NamedTuple):
    position: int | None  # None on a stage that has no copy of a tied weight
    size: int
    wire: str  # half types are summed in float32: the sum may overflow where the mean does not


@dataclass
class Batch:
    """Parameters that the ranks of a group reduce together."""

    members: list[Member]
    group: Group
    peers: Sequence[int]  # the ranks whose gradients end up in them

    @property
    def positions(self) -> list[int]:
        return [each.position for each in self.members if each.position is not None]


def as_list(parameters: Any) -> Any:
    """The parameters as a list, unread. What is no collection is left for `named` to refuse."""
    if isinstance(parameters, paddle.nn.Layer):
        return list(parameters.named_parameters())
    if isinstance(parameters, Mapping):
        return list(parameters.items())
    is_collection = hasattr(parameters, "__iter__") and not isinstance(
        parameters, str | bytes | Tensor
    )
    return list(parameters) if is_collection and type(parameters) is not list else parameters


class Plan:
    """What is reduced with whom. Every rank must make it, and all refuse together.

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
                require_same_cut(spec, layout.grid, user)
        self.ids = frozenset(trainable)
        self.is_member = np.zeros(len(given), bool)
        self.is_member[list(self.specs)] = True

        ties = find_ties(
            [p for p in listed if layout.pp > 1 and not spec_of(p).fleets_sums], layout
        )
        ties = [each for each in ties if not each.is_frozen]
        self.ties = [(positions.get(id(each.parameter)), each.stages) for each in ties]
        self.stages = {
            position: len(stages) for position, stages in self.ties if position is not None
        }
        self.sums: dict[str, Batch] = {}
        self._mismatch = ""
        for axis in SUM_AXES:
            own = [at for at, spec in self.specs.items() if spec.sum_axis == axis]
            self.sums[axis] = self._batch(own, layout.groups[axis])
        self.copies = [self._copies(False, "stage", layout.tp_group)]
        self.copies.append(self._copies(True, "expert_copies", layout.expert_tp_group))
        collectives.raise_together(
            ValueError(self._mismatch) if self._mismatch else None, layout.world
        )
        self.tied = self._tied([math.prod(each.shape) for each in ties])
        self._agree_on_bits([*self.sums.values(), *self.copies, self.tied])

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

    def agree(self, has_gradient: Mask, flags: int = 0) -> tuple[int, Mask] | None:
        """Gives any rank's flags, and which parameters get a gradient. None if plans differ."""
        bits = np.append(has_gradient, False)[self._bit_positions]
        if (answer := handshake.exchange(self.number, flags, np.packbits(bits).tobytes())) is None:
            return None
        merged = [np.bitwise_or.reduce(answer[1][at], axis=0) for at in self._bytes_of_peers]
        anywhere = np.zeros(len(has_gradient) + 1, bool)
        anywhere[self._bit_positions[np.unpackbits(np.concatenate(merged)).view(bool)]] = True
        return answer[0], anywhere[:-1]

    def share(self, position: int) -> float:
        """The factor that makes a reduced gradient a local one that would reduce to the same."""
        group = self.sums[self.specs[position].sum_axis].group
        return self.layout.dp / (group.nranks * self.stages.get(position, 1))

    def _batch(self, positions: list[int], group: Group) -> Batch:
        own = [self.parameters[position] for position in positions]
        shapes = [list(each.shape) for each in own]
        doubles = [index for index, each in enumerate(own) if _is_double(each)]
        description = [len(own), crc32(repr(shapes).encode()), doubles]
        (_, first), *others = everyone = collectives.all_gather_distinct(description, group)
        if differing := [(ranks[0], each[0]) for ranks, each in others if each[:2] != first[:2]]:
            self._mismatch = self._mismatch or (
                f"Ranks {group.ranks[0]} and {differing[0][0]} should hold copies of the same "
                f"parameters, but list {first[0]} and {differing[0][1]} of them, or of different "
                "shapes. Pass the same ones in the same order, and check the marks with describe()."
            )
            return Batch([], group, group.ranks)
        wide = {index for _, each in everyone for index in each[2]}
        members = [
            Member(position, math.prod(shape), "float64" if index in wide else "float32")
            for index, (position, shape) in enumerate(zip(positions, shapes, strict=True))
        ]
        return Batch(members, group, group.ranks)

    def _copies(self, expert: bool, axis: str, group: Group) -> Batch:
        if group.nranks == 1:
            return Batch([], group, group.ranks)
        unsplit = {s: m for s, m in self.specs.items() if not m.split and not m.sequence_parallel}
        own = [position for position, spec in unsplit.items() if spec.expert == expert]
        batch = self._batch(own, self.layout.groups[axis])
        return Batch(batch.members, group, batch.peers)

    def _tied(self, sizes: list[int]) -> Batch:
        layout, positions = self.layout, [position for position, _ in self.ties]
        doubles = [
            position is not None and _is_double(self.parameters[position]) for position in positions
        ]
        on_stages = zip(*collectives.all_gather_json(doubles, layout.pp_group), strict=True)
        members = [
            Member(position, size, "float64" if any(wide) else "float32")
            for position, size, wide in zip(positions, sizes, on_stages, strict=True)
        ]
        peers = [rank for rank, at in enumerate(layout.grid.places) if at.tp == layout.tp_rank]
        return Batch(members, layout.pp_group, peers)

    def _agree_on_bits(self, batches: list[Batch]) -> None:
        """A rank's message has a bit for each member of each batch, in whole bytes for a batch."""
        sizes = [-(-len(each.members) // 8) for each in batches]
        everyone = np.array(collectives.all_gather_json(sizes, self.layout.world))
        handshake.make_room(int(everyone.sum(1).max()))
        starts, self._bytes_of_peers = everyone.cumsum(1) - everyone, []
        bit_positions = []
        for index, (batch, size) in enumerate(zip(batches, sizes, strict=True)):
            peers = np.array(batch.peers)[:, None]
            self._bytes_of_peers.append((peers, starts[peers, index] + np.arange(size)))
            bit_positions += [
                -1 if each.position is None else each.position for each in batch.members
            ]
            bit_positions += [-1] * (8 * size - len(batch.members))
        self._bit_positions = np.array(bit_positions, np.int64)


def _is_double(parameter: Tensor) -> bool:
    return any(
        getattr(each, "dtype", None) == paddle.float64
        for each in (parameter, gradient_of(parameter))
    )
