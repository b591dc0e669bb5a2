"""Exchanges a few numbers between the hosts, which wait for each other and not for the devices."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from paddle_moe._paddle.streams import SideStream
from paddle_moe.comm import collectives, process_groups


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
