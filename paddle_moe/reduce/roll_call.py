"""Settles whether a step overlaps, before any rank has started a bucket.

A rank that leaves out backward would start its buckets only at the step, after collectives of the
user's that the others make after theirs, and NCCL would hang. So buckets start early only if all
ranks have entered backward. They are counted in a TCP store, where asking holds up no one.
"""

import time
from functools import cache
from typing import Any

from paddle_moe.comm import process_groups
from paddle_moe.layout.layout import Layout

PATIENCE = 2.0  # seconds, after which a rank that is late only costs the step its overlap


class RollCall:
    """One number in the store: 1 for each rank that is here, and more than all those for a veto."""

    def __init__(self, name: str, layout: Layout) -> None:
        """Every rank must make it. It counts those of its own stage."""
        self._name, self._store = name, _store_of(tuple(layout.grid.parts("stage")), layout.rank)
        self._size = layout.grid.degree("stage")
        self._veto = self._size + 1
        self._step = self._added = self._seen = 0
        self._outcome: bool | None = None

    def answer(self) -> None:
        """Says that this rank is in backward, and so will start all of its buckets there."""
        if self._outcome is None and not self._added and self._add(1) > self._size:
            self._add(-1)  # or the count could look complete after the veto
            self._outcome = False

    def is_complete(self) -> bool:
        """Whether all have answered: the same on every rank. One that has not, vetoes."""
        start = time.monotonic()
        while self._outcome is None:
            vetoes, present = divmod(self._seen, self._veto)
            waited = time.monotonic() - start
            if (present == self._size) != (vetoes > 0):  # both at once is about to be taken back
                self._outcome = not vetoes
            elif vetoes or (self._added and waited < PATIENCE):
                time.sleep(min(waited / 2, 0.02))
                self._add(0)
            elif self._add(self._veto) % self._veto == self._size:
                self._add(-self._veto)  # too late, since another rank may have started
        return self._outcome

    def begin_step(self) -> None:
        """Follows a handshake. Steps take turns with two numbers, as ranks reset one unevenly."""
        if self._added:
            self._add(-self._added)
        self._step, self._seen, self._outcome = self._step + 1, 0, None

    def _add(self, amount: int) -> int:
        self._added += amount
        self._seen = self._store.add(f"{self._name}/{self._step % 2}", amount)
        return self._seen


@cache
def _store_of(stages: tuple[tuple[int, ...], ...], rank: int) -> Any:
    return process_groups.new_store(next(each for each in stages if rank in each))
