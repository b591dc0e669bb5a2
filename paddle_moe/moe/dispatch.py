"""Moves rows of tokens between ranks, with their gradients. No size may be 0."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe.comm import autograd, collectives
from paddle_moe.comm.collectives import Group

Integers = NDArray[np.int64]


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
