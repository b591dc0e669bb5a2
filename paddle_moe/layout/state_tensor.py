"""Describes a tensor of optimizer state, and how it is sharded along with its parameter."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import contiguous, copy_into, device_of, on_device, uninitialised

Axes = tuple[int | None, ...]  # for each axis of a tensor, the parameter's that it runs along


class CompactMasterView(Protocol):
    """Gives access to an fp32 master weight of which the state holds only the remainder."""

    def upper_half(self) -> Tensor: ...

    def taker(self, master: NDArray[Any]) -> Callable[[], None]: ...


class StateTensor(NamedTuple):
    """Holds one tensor of optimizer state, with its relation to the parameter's axes."""

    tensor: Tensor
    axes: Axes
    span: range | None = None  # under ZeRO it is flat, and has only these elements
    compact: CompactMasterView | None = None


@without_auto_cast()
def reset_overwritten_master(master: Tensor, weight: Tensor) -> None:
    """Resets a master weight to the parameter's value wherever it no longer rounds to that."""
    own, known = weight.astype("float32"), on_device(master, device_of(weight))
    if 0 in weight.shape:
        return
    # Paddle 2.6's own cast cuts off on the CPU, where a step rounds.
    ops.copy_scale_add(
        contiguous(known), narrow := uninitialised(own.shape, weight.dtype, device_of(own))
    )
    is_kept = own == (rounded := narrow.astype("float32"))
    is_kept |= known - own == rounded - known  # compact state rounds a tie the other way
    if not is_kept.all():
        copy_into(master, paddle.where(is_kept, known, own))
