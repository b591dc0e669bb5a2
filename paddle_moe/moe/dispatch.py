"""Permutes tokens by expert, and moves them between ranks. No message may be empty."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.operators import along_rows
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
    if rows.dtype in HALF_TYPES:  # in which the atomic adds of a gather's backward are slow
        return ops.permute_rows(rows, sources, places)
    return paddle.gather(rows, sources)


def by_expert(rows: Tensor, counts: Integers, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each expert's block of the sorted rows, times its weight, plus its bias."""
    busy = np.flatnonzero(counts)
    blocks = paddle.split(rows, counts[busy].tolist())
    for stacked, combine in ((weight, paddle.matmul), (bias, operator.add)):
        if stacked is not None:
            own = paddle.unbind(stacked)
            blocks = [
                combine(block, own[expert]) for expert, block in zip(busy, blocks, strict=True)
            ]
    return paddle.concat(blocks)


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

    def mix(self, results: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum, for each row, of what has become of its sorted copies.

        Its backward leaves the weights out. The experts' backward applies those that they were
        sent, and gives their gradient, so that `results` need not be kept.
        """
        spread, combine = self._both_ways(self._rows, self._copies)
        return autograd.paired(results, partial(combine, weights=contiguous(weights)), spread)

    def _both_ways(self, count: int, copies: int) -> tuple[Callable[..., Tensor], ...]:
        return (
            lambda rows: self._sorting.spread(contiguous(rows), copies),
            lambda rows, **more: self._sorting.combine(contiguous(rows), count, copies, **more),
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
