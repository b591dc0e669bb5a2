"""Waits for other ranks for longer than the 30 seconds after which gloo gives up."""

import time
from collections import Counter
from functools import cache
from typing import Any

from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group

PATIENCE = 1800.0  # seconds, as long as Paddle gives NCCL
_rounds: Counter[str] = Counter()


def connect() -> None:
    """Every rank must call it before any calls `wait_for`."""
    if (world := process_groups.world()).nranks > 1 and collectives.is_gloo(world):
        _store()


def wait_for(group: Group) -> None:
    """Returns when all ranks of the group have called it. On NCCL it does nothing."""
    if group.nranks == 1 or not collectives.is_gloo(group):
        return
    _rounds[key := repr(group.ranks)] += 1
    start, count = time.monotonic(), _store().add(key, 1)
    while count < _rounds[key] * group.nranks:
        if (waited := time.monotonic() - start) > PATIENCE:
            raise TimeoutError(
                f"One of the ranks {group.ranks} has not come for {PATIENCE:g} seconds. Look for "
                "an error in its log."
            )
        time.sleep(min(waited / 10, 0.01))
        count = _store().add(key, 0)


@cache
def _store() -> Any:
    return process_groups.new_store(tuple(process_groups.world().ranks))
