"""Checks that ids are in range, without making a training step wait for a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import device_of
from paddle_moe.comm.deferred_read import DeferredReads

Complaint = Callable[[int], str]
_waiting: dict[str, DeferredReads[tuple[ops.Download, int, Complaint]]] = {}
_pauses: list[None] = []


@contextmanager
def checked_already() -> Iterator[None]:
    """A context with no checks, for a caller that has made them on all ranks together."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def require_below(name: str, ids: Tensor, bound: int, complaint: Complaint) -> None:
    """Refuses ids out of range. On a GPU with gradients on, later checks raise some calls late."""
    if _pauses:
        return
    key = name if paddle.is_grad_enabled() else ""
    at_once, waiting = not key or key not in _waiting, _waiting.setdefault(key, DeferredReads())
    ends = paddle.stack([ids.min(), ids.max()]).astype("float64")
    check = ops.Download(ends), bound, complaint
    for download, bound, complaint in waiting.put(check, device_of(ids), at_once):
        low, high = map(int, download.values())
        if low < 0 or high >= bound:
            waiting.clear()
            raise ValueError(f"{name} hold {complaint(low if low < 0 else high)}")


def require_in_vocabulary(name: str, ids: Tensor, vocab_size: int) -> None:
    """An id that no rank holds would silently count as zeros."""
    remedy = "Use the model's own tokenizer."
    require_below(
        name,
        ids,
        vocab_size,
        lambda bad: f"{bad}, outside the vocabulary of {vocab_size}. {remedy}",
    )
