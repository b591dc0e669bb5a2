"""Runs one round of Muon: momentum, pieces to their owners, Newton-Schulz, and back to update."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import flat_view, uninitialised
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.optimizer.muon.newton_schulz import orthogonalised
from paddle_moe.optimizer.muon.pieces import Lines, Matrix, Piece
from paddle_moe.optimizer.muon.rule import NewtonSchulzOptions
from paddle_moe.optimizer.muon.schedule import Assignment, batch_key
from paddle_moe.optimizer.update import UpdateLaunch
from paddle_moe.reduce.buckets import round_up

_ALIGNMENT = 8  # elements. It is also the least that a message has, as none may be empty
_ONE_LINE = 1 << 62

_Placed = list[tuple[Matrix, Piece, Lines]]


@dataclass
class _Batch:
    """Describes matrices of one shape and the same options, which lie end to end."""

    span: range  # in the round's buffer
    shape: tuple[int, int]
    recipe: NewtonSchulzOptions
    weights: NDArray[np.int64]  # the index of each one's
    parting: ops.Pieces  # from the iteration's result to the outbox
    moving: ops.Pieces  # and to this rank's own weights


class _Messages:
    """Lays out pieces in an all-to-all. Every rank adds all pieces, in the same order."""

    def __init__(self, team: Group) -> None:
        self._team, self._places = team, {rank: at for at, rank in enumerate(team.ranks)}
        self._sizes = np.zeros((team.nranks, team.nranks), np.int64)
        self._me = max(team.rank, 0)
        self._sent: list[tuple[Matrix, Piece, int, int]] = []
        self._received: list[tuple[Matrix, Piece, int, int]] = []

    def add(self, matrix: Matrix, piece: Piece, source: int, targets: list[int]) -> None:
        start, ends = self._places[source], [self._places[r] for r in targets if r != source]
        if start == self._me:
            self._sent += [(matrix, piece, end, self._sizes[start, end]) for end in ends]
        if self._me in ends:
            self._received.append((matrix, piece, start, self._sizes[start, self._me]))
        self._sizes[start, ends] += _aligned(piece.size + 1)  # with its flag

    def close(self) -> None:
        self.is_needed = bool(self._sizes.any())
        self._sizes = np.maximum(self._sizes, _ALIGNMENT)
        self.size = int(self._sizes[self._me].sum()) if self.is_needed else 0

    def sent(self) -> _Placed:
        return _placed(self._sent, self._sizes[self._me])

    def received(self) -> _Placed:
        return _placed(self._received, self._sizes[:, self._me])

    def exchange(self, outbox: Tensor) -> Tensor:
        return collectives.all_to_all(outbox, self._sizes, self._team)


class Round:
    """Runs this rank's part of a round, in one buffer: its matrices, an outbox and spare room.

    Each piece has a flag, which the momentum's pass sets unless the piece's gradient is all zeros.
    It travels behind its piece, and the owner makes a matrix zero if none of its flags is set. The
    same goes for a skipped step and a weight without a gradient, so only flags need zeroing.
    """

    def __init__(
        self,
        assignment: Assignment,
        team: Group,
        rank: int,
        recipes: Mapping[int, NewtonSchulzOptions],
    ) -> None:
        self.weights = np.unique([each.weight.index for _, each in assignment])
        self._types, self._rank, self._recipes = assignment[0][1].weight.form.types, rank, recipes
        self._offsets: dict[Matrix, int] = {}
        self._flags: dict[Matrix, int] = {}  # the first, of one for each piece
        own = [each for owner, each in assignment if owner == rank]
        batches = [list(alike) for _, alike in groupby(own, batch_key)]
        self._owned = self._stack(batches)
        self._inward, self._outward = _Messages(team), _Messages(team)
        kept, spare = [], []  # this rank's pieces of its own matrices, and those that another sends
        for owner, matrix in assignment:
            for piece in matrix.pieces:
                source = owner if owner in piece.ranks else piece.ranks[owner % len(piece.ranks)]
                self._inward.add(matrix, piece, source, [owner])
                self._outward.add(matrix, piece, owner, list(piece.ranks))
                if rank in piece.ranks and rank == owner:
                    kept.append((matrix, piece, self._in_stack(matrix, piece)))
                elif rank in piece.ranks and rank != source:
                    spare.append((matrix, piece))
        self._inward.close()
        self._outward.close()

        sent = [(m, p, at.moved(self._owned)) for m, p, at in self._inward.sent()]
        flags = [self._flag_of(m, p) for m, p, _ in kept] + [_behind(p, at) for _, p, at in sent]
        written, self._size = kept + sent, self._owned + self._inward.size
        for matrix, piece in spare:
            written.append((matrix, piece, _line_of(piece, self._size)))
            self._size += _aligned(piece.size)
        self._clearing = ops.Pieces([_run_of(1, 0, flag) for flag in flags], [])
        self._advancing = ops.Pieces(
            self._entries([(m, p, p.in_state, at) for m, p, at in written]),
            [],
            [(flag, 1) for flag in flags] + [(0, 0)] * len(spare),
        )
        received = self._inward.received()
        joined = self._entries([(m, p, at, self._in_stack(m, p)) for m, p, at in received])
        joined += [_run_of(1, _behind(p, at), self._flag_of(m, p)) for m, p, at in received]
        self._joining = ops.Pieces(joined, [])
        self._normalising = ops.Pieces(
            [_run_of(each.size, self._offsets[each], self._offsets[each]) for each in own],
            [],
            [(self._flags[each], len(each.pieces)) for each in own],
        )
        outgoing = self._outward.sent()
        self._batches = [self._batch_of(each, kept, outgoing) for each in batches]
        self._moving_received = self._moving(self._outward.received())

    def run(self, loaded: list[UpdateLaunch], is_stepped: NDArray[np.bool_], device: int) -> None:
        """Every rank of the team must call it. A skipped step runs too, so no host has to wait."""
        wide, narrow = self._types
        stacks = work = uninitialised(max(self._size, 1), wide, device)
        self._clearing.copy(ops.zeros([1], wide, device), work)
        for updater, inputs in loaded:
            self._advancing.advance(updater, work, inputs)
        if self._inward.is_needed:
            outbox = flat_view(work, range(self._owned, self._owned + self._inward.size))
            self._joining.copy(self._inward.exchange(outbox), work)
            del outbox
        if narrow != wide or self._size > self._owned:
            stacks = uninitialised(max(self._owned, 1), narrow, device)
        self._normalising.normalise(work, stacks)
        del work
        outbox = uninitialised(max(self._outward.size, 1), narrow, device)
        for batch in self._batches:
            result = _iterated(stacks, batch, is_stepped[batch.weights])
            batch.parting.copy(result, outbox)
            for updater, inputs in loaded:
                batch.moving.move(updater, result, inputs)
            del result
        del stacks
        if self._outward.is_needed:
            inbox = self._outward.exchange(outbox)
            for updater, inputs in loaded:
                self._moving_received.move(updater, inbox, inputs)

    def _stack(self, batches: list[list[Matrix]]) -> int:
        """Places this rank's matrices and then their flags, and returns where those end."""
        end = 0
        for alike in batches:
            self._offsets |= {each: end + at * each.size for at, each in enumerate(alike)}
            end += _aligned(len(alike) * alike[0].size)
        for each in self._offsets:
            self._flags[each], end = end, end + len(each.pieces)
        return _aligned(end)

    def _batch_of(self, alike: list[Matrix], kept: _Placed, outgoing: _Placed) -> _Batch:
        first, members = alike[0], set(alike)
        start = self._offsets[first]
        parted = [
            (m, p, self._in_stack(m, p).moved(-start), at) for m, p, at in outgoing if m in members
        ]
        return _Batch(
            range(start, start + len(alike) * first.size),
            first.shape,
            self._recipes[first.weight.form.recipe],
            np.array([each.weight.index for each in alike]),
            ops.Pieces(self._entries(parted), []),
            self._moving([(m, p, at.moved(-start)) for m, p, at in kept if m in members]),
        )

    def _flag_of(self, matrix: Matrix, piece: Piece) -> int:
        return self._flags[matrix] + matrix.pieces.index(piece)

    def _in_stack(self, matrix: Matrix, piece: Piece) -> Lines:
        return piece.in_matrix.moved(self._offsets[matrix])

    def _entries(self, listed: list[tuple[Matrix, Piece, Lines, Lines]]) -> list[tuple[int, ...]]:
        return [
            (matrix.weight.numbers[self._rank], piece.first, piece.size, *source, *target)
            for matrix, piece, source, target in listed
        ]

    def _moving(self, placed: _Placed) -> ops.Pieces:
        scales = [self._recipes[m.weight.form.recipe].scale(*m.shape) for m, *_ in placed]
        return ops.Pieces(self._entries([(m, p, at, p.in_state) for m, p, at in placed]), scales)


def _iterated(stacks: Tensor, batch: _Batch, is_stepped: NDArray[np.bool_]) -> Tensor:
    """The batch's matrices, orthogonalised. Those of weights without a gradient stay zeros."""
    whole = flat_view(stacks, batch.span, [len(is_stepped), *batch.shape])
    if is_stepped.all():
        return orthogonalised(whole, batch.recipe.coefficients)
    size = batch.shape[0] * batch.shape[1]
    edges = np.flatnonzero(np.diff(is_stepped, prepend=False, append=False)).tolist()
    for start, stop in list(pairwise(edges))[::2]:
        stack = flat_view(whole, range(start * size, stop * size), [stop - start, *batch.shape])
        ops.copy_scale_add(orthogonalised(stack, batch.recipe.coefficients), stack)
    return whole


def _placed(listed: list[tuple[Matrix, Piece, int, int]], sizes: NDArray[np.int64]) -> _Placed:
    starts = np.cumsum(sizes) - sizes
    return [(m, piece, _line_of(piece, int(starts[peer] + at))) for m, piece, peer, at in listed]


def _line_of(piece: Piece, offset: int) -> Lines:
    return Lines(offset - piece.first, _ONE_LINE, _ONE_LINE)


def _behind(piece: Piece, line: Lines) -> int:
    return line.offset + piece.first + piece.size


def _run_of(size: int, source: int, target: int) -> tuple[int, ...]:
    """The entry of `ops.Pieces` for contiguous elements that go from one buffer to another."""
    return 0, 0, size, source, _ONE_LINE, _ONE_LINE, target, _ONE_LINE, _ONE_LINE


def _aligned(count: int) -> int:
    return round_up(count, _ALIGNMENT)
