"""Works out Muon's whole matrices, and which rank has which piece, from all ranks' shards."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle_moe.layout.grid import Ranks
from paddle_moe.layout.shard import Columns, Shard
from paddle_moe.optimizer.muon.shards import WeightFormat, WeightShard


class Lines(NamedTuple):
    """Describes runs of `width` elements of a flat array, which begin `pitch` apart."""

    offset: int
    width: int
    pitch: int

    def moved(self, by: int) -> "Lines":
        return Lines(self.offset + by, self.width, self.pitch)

    def count_before(self, place: int) -> int:
        lines, rest = divmod(max(place - self.offset, 0), self.pitch)
        return lines * self.width + min(rest, self.width)


class Piece(NamedTuple):
    """Describes the part of a matrix whose state each of `ranks` has: some lines, from `first`."""

    ranks: Ranks
    first: int
    size: int
    in_state: Lines
    in_matrix: Lines


@dataclass(eq=False)
class MuonWeight:
    """Describes an unsharded weight, which holds one matrix or several."""

    name: str
    form: WeightFormat
    index: int
    numbers: dict[int, int]  # on each rank that has a shard or a replica
    steppers: list[int] = field(default_factory=list)  # those of them that have state


@dataclass(eq=False)
class Matrix:
    """Describes one matrix that is orthogonalised as a whole, with its pieces."""

    weight: MuonWeight
    shape: tuple[int, int]
    pieces: list[Piece] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


def find_matrices(by_weight: list[dict[int, WeightShard]]) -> tuple[list[MuonWeight], list[Matrix]]:
    """Takes each weight's shards by rank. The result, or the error, is the same on every rank."""
    weights: list[MuonWeight] = []
    matrices: list[Matrix] = []
    for held in by_weight:
        first = _require_alike(held)
        if first.number >= 0:
            numbers = {rank: each.number for rank, each in held.items()}
            weights.append(MuonWeight(first.name, first.form, len(weights), numbers))
            matrices += _matrices_of(weights[-1], held)
    return weights, matrices


def _require_alike(held: dict[int, WeightShard]) -> WeightShard:
    (rank, first), *others = held.items()
    for other, each in others:
        if (each.number < 0) != (first.number < 0):
            raise ValueError(
                f"'{first.name}' on rank {rank} is tied to '{each.name}' on rank {other}, but "
                'only one of them takes Muon. Give the groups of both the same "use_muon".'
            )
        if each.form != first.form:
            raise ValueError(
                f"'{first.name}' on rank {rank} and '{each.name}' on rank {other} should be of "
                "one weight, but differ in shape, type, parts or Muon's settings. Give every rank "
                "the same ones, in the same order."
            )
    return first


def _matrices_of(weight: MuonWeight, held: dict[int, WeightShard]) -> list[Matrix]:
    alike: dict[WeightShard, list[int]] = defaultdict(list)
    for rank, each in held.items():
        if each.span[0] < each.span[1]:
            alike[each._replace(name="", number=0)].append(rank)
            weight.steppers.append(rank)
    found: dict[tuple[int, Columns], Matrix] = {}
    for weight_shard, ranks in alike.items():
        for expert, columns, piece in _pieces_of(weight_shard, tuple(ranks), weight.name):
            shape = weight.form.shape[1], columns.width * columns.groups
            found.setdefault((expert, columns), Matrix(weight, shape)).pieces.append(piece)
    if any(_covered(each.pieces) != each.size for each in found.values()):
        raise ValueError(
            f"The ranks that step '{weight.name}' do not have all of it between them, and Muon "
            "needs whole matrices. Give the clip or DistributedOptimizer the model's layout."
        )
    return list(found.values())


def _pieces_of(
    weight_shard: WeightShard, ranks: Ranks, name: str
) -> Iterator[tuple[int, Columns, Piece]]:
    form, (start, stop) = weight_shard.form, weight_shard.span
    (_, height, pitch), width = weight_shard.local_shape, form.shape[2]
    every = form.parts.columns(width, form.by_head)
    for there, here in Shard(form.shape, weight_shard.ranges).boxes():
        rows = there[1].stop - there[1].start
        # Of a long stack, only the experts that the span reaches.
        size = height * pitch
        for local in range(max(here[0].start, start // size), min(here[0].stop, -(-stop // size))):
            corner = (local * height + here[1].start) * pitch + here[2].start
            for columns in every:
                if (found := _overlap(columns, there[2], width, pitch, name)) is None:
                    continue
                in_state, in_matrix = found[0].moved(corner), found[1]
                in_matrix = in_matrix.moved(there[1].start * in_matrix.pitch)
                first = in_state.count_before(start)
                last = min(in_state.count_before(stop), rows * in_matrix.width)
                if first < last:
                    piece = Piece(ranks, first, last - first, in_state.moved(-start), in_matrix)
                    yield local - here[0].start + there[0].start, columns, piece


def _overlap(
    columns: Columns, held: slice, width: int, pitch: int, name: str
) -> tuple[Lines, Lines] | None:
    """Where the held columns of a matrix lie: among all that are held, and in the matrix."""
    if columns.groups == 1:
        low, high = max(held.start, columns.start), min(held.stop, columns.start + columns.width)
        if low >= high:
            return None
        in_matrix = Lines(low - columns.start, high - low, columns.width)
        return Lines(low - held.start, high - low, pitch), in_matrix
    period = width // columns.groups
    if held.start % period or held.stop % period or held.stop - held.start != pitch:
        raise ValueError(
            f"'{name}' is sharded inside one of its {columns.groups} groups of parts, which Muon "
            "cannot join. Use a tp that divides their number."
        )
    before, own = (count // period * columns.width for count in (held.start, pitch))
    in_matrix = Lines(before, own, columns.width * columns.groups)
    return Lines(columns.start, columns.width, period), in_matrix


def _covered(pieces: list[Piece]) -> int:
    """Replicas of an expert may be partitioned differently, so pieces may overlap."""
    count, ends = 0, defaultdict[Lines, int](int)
    for piece in sorted(pieces, key=lambda each: each.first):
        end = max(ends[piece.in_matrix], piece.first + piece.size)
        count += end - max(ends[piece.in_matrix], piece.first)
        ends[piece.in_matrix] = end
    return count
