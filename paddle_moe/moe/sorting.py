"""Sorts copies of rows by expert, on the device."""

import paddle
from paddle import Tensor

from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe._paddle.operators import along_rows
from paddle_moe._paddle.tensors import cast
from paddle_moe.comm.collectives import padded


def tally(chosen: Tensor, experts: int, votes: Tensor | None = None) -> Tensor:
    """How often each was chosen. `paddle.bincount` would wait for the device."""
    votes = paddle.ones_like(chosen) if votes is None else votes.expand(chosen.shape)
    zeros = paddle.zeros([experts], "int64")
    return paddle.scatter_nd_add(zeros, chosen.reshape([-1, 1]), votes.flatten())


class Sorting:
    """Row r has a copy for each of the experts `chosen[r]`.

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
        return paddle.gather(padded(rows, self._order.shape[0]), self._order)

    def mix(self, results: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum, for each row, of what has become of its sorted copies."""
        places = self._places[: self._rows * self._copies]
        own = paddle.gather(results, places).reshape([self._rows, self._copies, -1])
        with without_auto_cast():
            mixed = paddle.matmul(cast(weights, own.dtype).unsqueeze(1), own)
        return cast(mixed.squeeze(1), weights.dtype)
