"""Checks that ids are in range, without making a training step wait for a GPU."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import device_of
from paddle_moe.comm.late import Late

Complaint = Callable[[int], str]
_waiting: dict[str, Late[tuple[ops.Download, int, Complaint]]] = {}


def require_below(name: str, ids: Tensor, bound: int, complaint: Complaint) -> None:
    """Refuses ids out of range. On a GPU with gradients on, later checks raise some calls late."""
    at_once = name not in _waiting or not paddle.is_grad_enabled()
    waiting = _waiting.setdefault(name, Late())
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
