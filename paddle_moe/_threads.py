"""Chooses how many CPU threads the kernels use.

`PADDLE_MOE_NUM_THREADS` is read at import. The default is this rank's share of the usable cores.
"""

import os
from pathlib import Path

from paddle_moe import _checks

_MOST = 1024


def checked(name: str, count: object) -> int:
    return _checks.at_most(name, _checks.integer(name, count), _MOST)


def default_count() -> int:
    # OMP_NUM_THREADS says nothing of what the user wants: importing Paddle sets it to 1.
    if asked := os.environ.get("PADDLE_MOE_NUM_THREADS", "").strip():
        if not asked.isdecimal():
            raise ValueError(f"PADDLE_MOE_NUM_THREADS is {asked!r}. It must be a whole number.")
        return checked("PADDLE_MOE_NUM_THREADS", int(asked))
    ranks_here = int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))
    return max(1, min(_MOST, _usable_cores() // ranks_here))


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    container_limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = container_limit.read_text().split() if container_limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, -(-int(quota) // int(period)))
