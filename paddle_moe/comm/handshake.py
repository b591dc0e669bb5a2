"""Makes the handshake: one all-gather a step, in which ranks share what only their hosts know."""

from enum import IntFlag
from functools import cache

import numpy as np
from numpy.typing import NDArray

from paddle_moe._paddle.streams import SideStream
from paddle_moe.comm import collectives, process_groups

NO_PLAN = 0
_HEADER = 8  # bytes: the number of a plan, and flags
# Ranks that have different plans must still send equally much, so this only grows, on all together.
_width = 0


class Flag(IntFlag):
    """Lists the conditions that a rank reports to the others in the handshake."""

    ERROR = 1
    PARAMS_CHANGED = 2  # so the user's functions will be called, and may raise
    OUTDATED = 4  # a bucket has changed since it started
    SAW_BACKWARD = 8
    NO_OVERLAP = 16
    FOUND_INF = 32  # a GradScaler has overwritten its gradients, and the step will be skipped


def make_room(size: int) -> None:
    """Widens the exchange. Every rank must call it with the same number of bytes."""
    global _width
    _width = max(_width, -(-size // 4) * 4)


def exchange(plan: int, flags: int, content: bytes) -> tuple[int, NDArray[np.uint8]] | None:
    """The flags that any rank has set, and each one's content. None if their plans differ."""
    header = np.array([plan, flags], np.int32).tobytes()
    rows = all_gather(np.frombuffer(header + content.ljust(_width, b"\0"), np.int32).copy())
    if plan == NO_PLAN or (rows[:, 0] != plan).any():
        return None
    return int(np.bitwise_or.reduce(rows[:, 1])), rows.view(np.uint8)[:, _HEADER:]


def ask_for_a_new_plan() -> None:
    """Takes part in the `exchange`, for a rank that has no plan."""
    exchange(NO_PLAN, 0, b"")


def all_gather(words: NDArray[np.int32]) -> NDArray[np.int32]:
    """A row for each rank of the world. All must send equally many."""
    if (size := process_groups.world().nranks) > 1:
        group, stream = _channel()
        words = stream.round_trip(words, lambda own: collectives.all_gather_flat(own, group))
    return words.reshape(size, -1)


@cache
def _channel() -> tuple[collectives.Group, SideStream]:
    """A group and a stream of its own, so that it queues behind no other work."""
    group = process_groups.split([tuple(process_groups.world().ranks)], "hosts")
    return group, SideStream(collectives.wire_device(group))
