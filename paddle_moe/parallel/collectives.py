"""Collectives that give the same result on NCCL and gloo, and on a group of one rank."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_moe import _paddle

__all__ = ["Group"]


def is_gloo(group: Group) -> bool:
    return group.backend.lower() == "gloo"


def all_reduce(tensor: Tensor, group: Group, *, largest: bool = False) -> Tensor:
    """The sum or maximum over the group. Use the result: `tensor` may or may not be overwritten."""
    if group.nranks == 1 or 0 in tensor.shape:
        return tensor
    # gloo adds half types as if they were integers.
    widen = tensor.dtype in _paddle.HALF_TYPES and is_gloo(group)
    message = tensor.astype("float32") if widen else tensor.contiguous()
    dist.all_reduce(message, op=dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, group=group)
    return message.astype(tensor.dtype) if widen else message


def all_gather(tensor: Tensor, group: Group) -> list[Tensor]:
    """Every rank's tensor, all of one shape, in order of rank."""
    if group.nranks == 1 or 0 in tensor.shape:
        return [tensor] * group.nranks
    if tensor.dtype in _paddle.HALF_TYPES and is_gloo(group):
        return [piece.astype(tensor.dtype) for piece in all_gather(tensor.astype("float32"), group)]
    pieces: list[Tensor] = []
    dist.all_gather(pieces, tensor.contiguous(), group=group)
    return pieces


def all_gather_json(value: Any, group: Group) -> list[Any]:
    text = json.dumps(value).encode()
    if group.nranks == 1:
        return [json.loads(text)]
    longest = int(all_reduce(paddle.to_tensor([len(text)]), group, largest=True).item())
    words = np.frombuffer(text.ljust((longest + 3) // 4 * 4), dtype=np.int32)
    return [
        json.loads(each.numpy().tobytes()) for each in all_gather(paddle.to_tensor(words), group)
    ]


@contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """If the body raises on any rank, every rank raises, so that none is left waiting.

    The body itself must not communicate.
    """
    try:
        yield
    except Exception as error:
        kind = next((k for k in _SHARED_ERRORS.values() if isinstance(error, k)), RuntimeError)
        all_gather_json([kind.__name__, str(error)], group)
        raise
    for rank, failure in zip(group.ranks, all_gather_json(None, group), strict=True):
        if failure:
            raise _SHARED_ERRORS.get(failure[0], RuntimeError)(f"On rank {rank}: {failure[1]}")


_SHARED_ERRORS = {
    kind.__name__: kind for kind in (FileNotFoundError, OSError, TypeError, ValueError)
}
