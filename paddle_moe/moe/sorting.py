"""Sorts copies of rows by expert, on the device."""

from functools import cached_property, reduce

import paddle
from paddle import Tensor

from paddle_moe import _paddle
from paddle_moe.sharding import autograd


def tally(chosen: Tensor, experts: int, votes: Tensor | None = None) -> Tensor:
    """How often each was chosen. `paddle.bincount` would wait for the device."""
    votes = paddle.ones_like(chosen) if votes is None else votes.expand(chosen.shape)
    zeros = paddle.zeros([experts], "int64")
    return paddle.scatter_nd_add(zeros, chosen.reshape([-1, 1]), votes.flatten())


def padded(rows: Tensor, count: int) -> Tensor:
    """With rows of zeros, up to that count."""
    if (missing := count - rows.shape[0]) <= 0:
        return rows
    return paddle.concat([rows, paddle.zeros([missing, *rows.shape[1:]], rows.dtype)])


class Sorting:
    """Row r has a copy for each of the experts `chosen[r]`.

    `fillers` are the experts of some more copies, of any row, which no result depends on. Gradients
    are gathered too: a GPU would scatter them with atomic adds, in another order on each run.
    """

    def __init__(self, chosen: Tensor, fillers: Tensor | None = None) -> None:
        self._rows, self._copies = chosen.shape
        experts = chosen.flatten()
        experts = experts if fillers is None else paddle.concat([experts, fillers])
        total = experts.shape[0]
        self._order = paddle.argsort(experts * total + paddle.arange(total))
        self.sources = self._order // self._copies % self._rows  # the row of each sorted copy

    @cached_property
    def _places(self) -> Tensor:
        return paddle.argsort(self._order)[: self._rows * self._copies]

    def spread(self, rows: Tensor) -> Tensor:
        """The sorted copies."""
        return autograd.paired_locally(rows, lambda x: paddle.gather(x, self.sources), self._sum)

    def sort(self, values: Tensor) -> Tensor:
        """From one value, or one row of them, for each of a row's copies."""
        return autograd.paired_locally(values, self._sorted, self._unsorted)

    def unsort(self, values: Tensor) -> Tensor:
        return autograd.paired_locally(values, self._unsorted, self._sorted)

    def _sorted(self, values: Tensor) -> Tensor:
        return paddle.gather(padded(values.flatten(0, 1), self._order.shape[0]), self._order)

    def _unsorted(self, values: Tensor) -> Tensor:
        shape = [self._rows, self._copies, *values.shape[1:]]
        return paddle.gather(values, self._places).reshape(shape)

    def _sum(self, copies: Tensor) -> Tensor:
        places = paddle.unbind(self._places.reshape([self._rows, self._copies]).t().contiguous())
        terms = (_paddle.widened(paddle.gather(copies, each)) for each in places)
        return _paddle.cast(reduce(paddle.add, terms), copies.dtype)
