"""Provides barriers in a TCP store, for background threads and for waits too long for gloo."""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from paddle_moe import _shutdown
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group

PATIENCE = 600.0  # seconds in which no rank has come, or given a sign of life
_SECONDS_BETWEEN_SIGNS = 2


class StoreBarrier:
    """Lets all ranks meet without a collective. Each makes it under the same new name.

    Each rank must also close it.
    """

    def __init__(self, name: str) -> None:
        world = process_groups.world()
        self._name, self._size, self._serves = name, world.nranks, world.rank == 0
        self._round, self._is_busy = 0, False
        self._lock, self._closed = threading.Lock(), threading.Event()
        if self._size > 1:
            self._store = _store("barriers")
        if self._size > 1 and not _shutdown.has_begun():
            threading.Thread(target=self._give_signs_of_life, daemon=True).start()

    @contextmanager
    def together(self) -> Iterator[None]:
        """A context that all ranks leave together, and in which an error is raised on all."""
        if self._size == 1:
            yield
            return
        self._round, self._is_busy = self._round + 1, True
        key, failing = str(self._round), self._size + 1
        try:
            yield
        except BaseException as error:
            with self._lock:
                self._store.set(f"{self._name}/error", json.dumps(collectives.packed_error(error)))
            self._meet(key, 1 + failing)
            raise
        if self._meet(key, 1) >= failing:
            with self._lock:
                raise collectives.unpacked_error(
                    *json.loads(self._store.get(f"{self._name}/error"))
                )

    def close(self) -> None:
        """The rank that serves the store stays until the others have heard the outcome."""
        self._closed.set()
        if self._size > 1 and not self._is_busy:
            self._meet("end", 1) if self._serves else self._add("end", 1)

    def _meet(self, key: str, amount: int) -> int:
        self._is_busy, count = False, self._add(key, amount)
        start = last_change = time.monotonic()
        seen: tuple[int, int] | None = None
        while count % (self._size + 1) < self._size:
            time.sleep(min((time.monotonic() - start) / 10 + 1e-4, 0.25))
            count = self._add(key, 0)
            if seen != (seen := (count, self._add("busy", 0))):
                last_change = time.monotonic()
            elif time.monotonic() - last_change > PATIENCE:
                self._is_busy = True  # so that `close` does not wait again
                raise TimeoutError(f"A rank has given no sign of life for {PATIENCE:g} seconds.")
        return count

    def _give_signs_of_life(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_SIGNS):
            self._add("busy", self._is_busy)

    def _add(self, key: str, amount: int) -> int:
        with self._lock:
            return self._store.add(f"{self._name}/{key}", int(amount))


@cache
def _store(_purpose: str) -> Any:
    """Connects once for each purpose, since a connection must not be shared between threads."""
    return process_groups.new_store(tuple(process_groups.world().ranks))


_STAGE_PATIENCE = 1800.0  # seconds, as long as Paddle gives NCCL
_rounds: Counter[str] = Counter()


def connect() -> None:
    """Every rank must call it before any calls `wait_for`."""
    if (world := process_groups.world()).nranks > 1 and collectives.is_gloo(world):
        _store("stages")


def wait_for(group: Group) -> None:
    """Returns when all ranks of the group have called it. On NCCL it does nothing."""
    if group.nranks == 1 or not collectives.is_gloo(group):
        return
    _rounds[key := repr(group.ranks)] += 1
    start, count = time.monotonic(), _store("stages").add(key, 1)
    while count < _rounds[key] * group.nranks:
        if (waited := time.monotonic() - start) > _STAGE_PATIENCE:
            raise TimeoutError(
                f"One of the ranks {group.ranks} has not come for {_STAGE_PATIENCE:g} seconds. "
                "Check its log for an error."
            )
        time.sleep(min(waited / 10, 0.01))
        count = _store("stages").add(key, 0)
