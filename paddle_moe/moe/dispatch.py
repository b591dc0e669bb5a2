"""Permutes tokens by expert, and moves them between ranks. No message may be empty."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe._paddle.operators import along_rows, can_scatter_half_types
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import HALF_TYPES, cast, contiguous
from paddle_moe.comm import autograd, collectives
from paddle_moe.comm.collectives import Group, padded

Integers = NDArray[np.int64]


def count_per_expert(chosen: Tensor, experts: int, votes: Tensor | None = None) -> Tensor:
    """How often each expert was chosen. `paddle.bincount` would wait for the device."""
    votes = paddle.ones_like(chosen) if votes is None else votes.expand(chosen.shape)
    zeros = paddle.zeros([experts], "int64")
    return paddle.scatter_nd_add(zeros, chosen.reshape([-1, 1]), votes.flatten())


class TokenPermutation:
    """Sorts copies of the rows by expert: row r has one for each of `chosen[r]`.

    `fillers` are the experts of some more copies, of zeros, which no result depends on.
    """

    def __init__(self, chosen: Tensor, fillers: Tensor | None = None) -> None:
        self._rows, self._copies = chosen.shape
        experts = chosen.flatten()
        experts = experts if fillers is None else paddle.concat([experts, fillers])
        total = experts.shape[0]
        positions = paddle.arange(total)
        keys = (experts * total + positions).unsqueeze(0)
        self._order = along_rows(paddle.argsort, keys).flatten()
        # Not into `positions` itself, which a traced program would overwrite as it reads it.
        self._places = paddle.scatter(paddle.zeros_like(positions), self._order, positions)

    def spread(self, rows: Tensor) -> Tensor:
        """The sorted copies.

        If a row were gathered several times, a GPU would add up its gradients atomically, in its
        own type and in another order on each run. So it is copied first.
        """
        if self._copies > 1:
            rows = rows.unsqueeze(1).expand([-1, self._copies, -1]).flatten(0, 1)
        return _moved(padded(rows, self._order.shape[0]), self._places, self._order)

    def restore(self, results: Tensor) -> Tensor:
        """What has become of the sorted copies, in their first order and without the fillers."""
        own, count = _moved(results, self._order, self._places), self._rows * self._copies
        return own if count == own.shape[0] else own[:count]

    def mix(self, results: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum, for each row, of what has become of its sorted copies."""
        own = self.restore(results).reshape([self._rows, self._copies, -1])
        with without_auto_cast():
            mixed = paddle.matmul(cast(weights, own.dtype).unsqueeze(1), own)
        return cast(mixed.squeeze(1), weights.dtype)


def _moved(rows: Tensor, places: Tensor, sources: Tensor) -> Tensor:
    """Permutes half types by a scatter, as a gather's backward adds atomically, slowly in those.

    Wider types keep the gather, which alone has a gradient of its gradient. So does the CPU,
    where Paddle has no scatter in half types.
    """
    if rows.dtype not in HALF_TYPES or not can_scatter_half_types(rows):
        return paddle.gather(rows, sources)
    with without_auto_cast():
        return paddle.scatter(rows.detach(), places, rows)


class KernelPermutation:
    """Sorts as `TokenPermutation` does, in Triton's kernels, and allows one backward only."""

    def __init__(self, chosen: Tensor, fillers: Tensor, experts: int) -> None:
        from paddle_moe.kernels.experts import Sorting

        self._rows, self._copies = chosen.shape
        flat = paddle.concat([chosen.flatten(), fillers])
        self._sorting = Sorting.of(flat, experts, tile=1, fillers=fillers.shape[0])

    def spread(self, rows: Tensor) -> Tensor:
        return autograd.paired(rows, *self._both_ways(self._rows, self._copies))

    def spread_weights(self, weights: Tensor) -> Tensor:
        """A column, with the weight of each sorted copy."""
        column = weights.reshape([-1, 1])
        return autograd.paired(column, *self._both_ways(column.shape[0], 1))

    def add_up(self, results: Tensor) -> Tensor:
        """The sum, for each row, of what has become of its sorted copies."""
        return autograd.paired(results, *reversed(self._both_ways(self._rows, self._copies)))

    def _both_ways(self, count: int, copies: int) -> tuple[autograd.Transform, ...]:
        return (
            lambda rows: self._sorting.spread(contiguous(rows), copies),
            lambda rows: self._sorting.combine(contiguous(rows), count, copies),
        )


def own_rows(rows: Tensor, sizes: Integers, group: Group) -> Tensor:
    return rows[int(sizes[: group.rank].sum()) : int(sizes[: group.rank + 1].sum())].clone()


def _all_rows(rows: Tensor, sizes: Integers, group: Group) -> Tensor:
    return paddle.concat(collectives.all_gather_rows(rows, sizes.tolist(), group))


def split_rows(rows: Tensor, sizes: Integers, group: Group) -> Tensor:
    if group.nranks == 1:
        return rows
    return autograd.paired(
        rows, lambda x: own_rows(x, sizes, group), lambda g: _all_rows(g, sizes, group)
    )


def join_rows(rows: Tensor, sizes: Integers, group: Group) -> Tensor:
    if group.nranks == 1:
        return rows
    return autograd.paired(
        rows, lambda x: _all_rows(x, sizes, group), lambda g: own_rows(g, sizes, group)
    )


def exchange(rows: Tensor, sizes: Integers, group: Group) -> Tensor:
    """Rank a's next `sizes[a, b]` rows go to rank b, and their gradients come back."""
    if group.nranks == 1:
        return rows
    return autograd.paired(
        rows,
        lambda x: collectives.all_to_all(x, sizes, group),
        lambda g: collectives.all_to_all(g, sizes.T, group),
    )
