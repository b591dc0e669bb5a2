"""Runs one round of Muon: momentum, pieces to their owners, Newton-Schulz, and back to update."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import flat_view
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


@dataclass
class _Batch:
    """Describes matrices of one shape and the same options, which lie end to end."""

    offset: int
    shape: tuple[int, int]
    recipe: NewtonSchulzOptions
    weights: NDArray[np.int64]  # the index of each one's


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
        self._sizes[start, ends] += _aligned(piece.size)

    def close(self) -> None:
        self.is_needed = bool(self._sizes.any())
        self._sizes = np.maximum(self._sizes, _ALIGNMENT)
        self.size = int(self._sizes[self._me].sum()) if self.is_needed else 0

    def sent(self) -> list[tuple[Matrix, Piece, Lines]]:
        return _placed(self._sent, self._sizes[self._me])

    def received(self) -> list[tuple[Matrix, Piece, Lines]]:
        return _placed(self._received, self._sizes[:, self._me])

    def exchange(self, outbox: Tensor) -> Tensor:
        return collectives.all_to_all(outbox, self._sizes, self._team)


class Round:
    """Runs this rank's part of a round, in one buffer: its matrices, an outbox and spare room."""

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
        self._batches: list[_Batch] = []
        self._owned = self._stack([each for owner, each in assignment if owner == rank])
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

        written = kept + [(m, p, at.moved(self._owned)) for m, p, at in self._inward.sent()]
        self._size = self._owned + self._inward.size
        for matrix, piece in spare:
            written.append((matrix, piece, _line_of(piece, self._size)))
            self._size += _aligned(piece.size)
        self._advancing = self._pieces([(m, p, p.in_state, at) for m, p, at in written])
        self._joining = self._pieces(
            [(m, p, at, self._in_stack(m, p)) for m, p, at in self._inward.received()]
        )
        self._parting = self._pieces(
            [(m, p, self._in_stack(m, p), at) for m, p, at in self._outward.sent()]
        )
        self._moving_own, self._moving_received = (
            self._pieces([(m, p, at, p.in_state) for m, p, at in each], scales=True)
            for each in (kept, self._outward.received())
        )
        wholes = [(each.size, (at, _ONE_LINE, _ONE_LINE)) for each, at in self._offsets.items()]
        self._normalising = ops.Pieces([(0, 0, size, *at, *at) for size, at in wholes], [])

    def run(self, loaded: list[UpdateLaunch], is_stepped: NDArray[np.bool_], device: int) -> None:
        """Every rank of the team must call it. A skipped step runs too, so no host has to wait."""
        wide, narrow = self._types
        stacks = work = _zeros(self._size, wide, device)
        for updater, inputs in loaded:
            self._advancing.advance(updater, work, inputs)
        if self._inward.is_needed:
            outbox = flat_view(work, range(self._owned, self._owned + self._inward.size))
            self._joining.copy(self._inward.exchange(outbox), work)
            del outbox
        if narrow != wide or self._size > self._owned:
            stacks = _zeros(self._owned, narrow, device)
        self._normalising.normalise(work, stacks)
        del work
        for batch in self._batches:
            _iterate(stacks, batch, is_stepped[batch.weights])
        moves = [(self._moving_own, stacks)]
        if self._outward.is_needed:
            self._parting.copy(stacks, outbox := _zeros(self._outward.size, narrow, device))
            moves.append((self._moving_received, self._outward.exchange(outbox)))
        for pieces, source in moves:
            for updater, inputs in loaded:
                pieces.move(updater, source, inputs)

    def _stack(self, matrices: list[Matrix]) -> int:
        end = 0
        for (_, shape, recipe), group in groupby(matrices, batch_key):
            alike = list(group)
            weights = np.array([each.weight.index for each in alike])
            self._batches.append(_Batch(end, shape, self._recipes[recipe], weights))
            self._offsets |= {each: end + at * each.size for at, each in enumerate(alike)}
            end += _aligned(len(alike) * alike[0].size)
        return end

    def _in_stack(self, matrix: Matrix, piece: Piece) -> Lines:
        return piece.in_matrix.moved(self._offsets[matrix])

    def _pieces(
        self, listed: list[tuple[Matrix, Piece, Lines, Lines]], scales: bool = False
    ) -> ops.Pieces:
        entries = [
            (matrix.weight.numbers[self._rank], piece.first, piece.size, *source, *target)
            for matrix, piece, source, target in listed
        ]
        factors = (self._recipes[m.weight.form.recipe].scale(*m.shape) for m, *_ in listed)
        return ops.Pieces(entries, list(factors) if scales else [])


def _iterate(stacks: Tensor, batch: _Batch, is_stepped: NDArray[np.bool_]) -> None:
    size = batch.shape[0] * batch.shape[1]
    edges = np.flatnonzero(np.diff(is_stepped, prepend=False, append=False)).tolist()
    for start, stop in list(pairwise(edges))[::2]:
        span = range(batch.offset + start * size, batch.offset + stop * size)
        stack = flat_view(stacks, span, [stop - start, *batch.shape])
        ops.copy_scale_add(orthogonalised(stack, batch.recipe.coefficients), stack)


def _placed(
    listed: list[tuple[Matrix, Piece, int, int]], sizes: NDArray[np.int64]
) -> list[tuple[Matrix, Piece, Lines]]:
    starts = np.cumsum(sizes) - sizes
    return [(m, piece, _line_of(piece, int(starts[peer] + at))) for m, piece, peer, at in listed]


def _line_of(piece: Piece, offset: int) -> Lines:
    return Lines(offset - piece.first, _ONE_LINE, _ONE_LINE)


def _aligned(count: int) -> int:
    return round_up(count, _ALIGNMENT)


def _zeros(size: int, dtype: str, device: int) -> Tensor:
    """In a skipped step, and for a weight without a gradient, nothing else is written there."""
    return ops.zeros([max(size, 1)], dtype, device)
