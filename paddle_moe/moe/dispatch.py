"""Moves rows of tokens about, on one rank and between ranks, with their gradients.

Here every tensor of rows ends in one spare row that no result depends on. So no tensor is ever
empty, every rank takes part in every collective of the backward pass, and idle experts get a
gradient of zeros, as they do in one process.
"""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe.parallel import collectives
from paddle_moe.parallel.collectives import Group
from paddle_moe.sharding import autograd

Integers = NDArray[np.int64]


def with_spare_row(rows: Tensor) -> Tensor:
    return paddle.concat([rows, paddle.zeros([1, *rows.shape[1:]], rows.dtype)])


def pick(rows: Tensor, indices: Integers) -> Tensor:
    return paddle.index_select(rows, paddle.to_tensor(np.append(indices, rows.shape[0] - 1)))


def gather_counts(counts: Integers, group: Group) -> Integers:
    return np.stack(
        [each.numpy() for each in collectives.all_gather(paddle.to_tensor(counts), group)]
    )


def _own_rows(rows: Tensor, sizes: Integers, group: Group) -> Tensor:
    return _keep(rows, np.arange(sizes[: group.rank].sum(), sizes[: group.rank + 1].sum()))


def _all_rows(rows: Tensor, sizes: Integers, group: Group) -> Tensor:
    gathered = paddle.concat(collectives.all_gather_rows(rows, (sizes + 1).tolist(), group))
    return _without_separators(gathered, sizes)


def _keep(rows: Tensor, indices: Integers) -> Tensor:
    """Those rows, and a spare row of zeros, which as a gradient must not count."""
    return pick(with_spare_row(rows), indices)


def _without_separators(rows: Tensor, sizes: Integers) -> Tensor:
    """From blocks of these sizes that each end in a spare row."""
    return _keep(rows, np.delete(np.arange(rows.shape[0]), np.cumsum(sizes + 1) - 1))


def split_rows(rows: Tensor, sizes: Integers, group: Group) -> Tensor:
    return autograd.paired(
        rows, lambda x: _own_rows(x, sizes, group), lambda g: _all_rows(g, sizes, group)
    )


def join_rows(rows: Tensor, sizes: Integers, group: Group) -> Tensor:
    return autograd.paired(
        rows, lambda x: _all_rows(x, sizes, group), lambda g: _own_rows(g, sizes, group)
    )


def exchange(rows: Tensor, sizes: Integers, group: Group) -> Tensor:
    """Rank a's next `sizes[a, b]` rows go to rank b, and their gradients come back."""

    def send(x: Tensor, sizes: Integers) -> Tensor:
        spare = x.shape[0] - 1
        separated = np.insert(np.arange(spare), np.cumsum(sizes[group.rank]), spare)
        message = paddle.index_select(x, paddle.to_tensor(separated))
        return _without_separators(
            collectives.all_to_all(message, sizes + 1, group), sizes[:, group.rank]
        )

    if group.nranks == 1:
        return rows
    return autograd.paired(rows, lambda x: send(x, sizes), lambda g: send(g, sizes.T))
