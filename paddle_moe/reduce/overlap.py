"""Overlaps the reduction with backward, starting each bucket at the same point on all ranks.

A parameter may get its gradient on one rank only. If a bucket simply started once it was full,
ranks would start it on different sides of a layer's collective, and deadlock. So backward is cut
into windows, by those collectives and by its end. In the first step, ranks agree on a window and a
place in the order for each bucket. It starts once it is full and in turn, or as its window closes.

Only a step's last backward starts buckets, and only if all ranks have entered it, so that a rank
may leave out any of its micro-batches.

An early sum goes into memory of its own. A fingerprint shows at the step whether anything has
written to the bucket since, and if so the early sums are thrown away.

Of several optimizers only the newest overlaps, since one's collectives would come between
another's.
"""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from paddle_moe import ops
from paddle_moe._paddle.callers import backward_depth
from paddle_moe._paddle.patches import after_failed_backward
from paddle_moe._paddle.runtime import HOST, without_auto_cast
from paddle_moe._paddle.streams import SideStream
from paddle_moe._paddle.tensors import after_this_backward
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.layout import expert_lists
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.spec import SUM_AXES
from paddle_moe.reduce.buckets import FlatBucket
from paddle_moe.reduce.plan import ReducePlan

# A loop that edits its gradients at every step would send them twice, so overlap then rests.
_WASTED_STEPS, _RESTING_STEPS = 8, 200
_newest: "Overlap | None" = None  # two could take turns differently


def can_overlap(world: Group) -> bool:
    """Whether an early start gains anything. On gloo, whose calls block, it does not."""
    return world.nranks > 1 and not collectives.is_gloo(world)


class Overlap:
    """Starts buckets during backward, in a learnt order. `prepare` readies one by its index."""

    def __init__(
        self, plan: ReducePlan, buckets: list[FlatBucket], prepare: Callable[[int], object]
    ) -> None:
        self._buckets, self._prepare = buckets, prepare
        self._vote = OverlapVote(str(plan.number), plan.layout)
        self._stream = SideStream(buckets[0].device if buckets else HOST)
        self._learnt: list[tuple[float, int]] = []  # the window and the index of each bucket
        self._last_pass_begins = 0  # the first window of the backward that starts the buckets
        self._expected = [len(each.spans) for each in buckets]
        self._blank_starts: list[Callable[[], None]] = []
        self._wasted = self._resting = 0
        self.is_paused = self._is_starting = False
        self._become_newest()
        self.begin_step()

    @property
    def is_armed(self) -> bool:
        """Whether other ranks may be waiting for a bucket that has not started here."""
        return self._started < len(self._order)

    def begin_step(self, was_wasted: bool = False) -> None:
        self._wasted = (self._wasted + 1) * was_wasted
        self._resting = _RESTING_STEPS if self._wasted == _WASTED_STEPS else self._resting - 1
        self._order = [] if self._resting > 0 else self._learnt
        self._fingerprints: dict[int, ops.Fingerprint] = {}  # of the buckets that have started
        self._counts, self._last = [0] * len(self._buckets), [(-1, 0)] * len(self._buckets)
        self._window = self._started = self.arrivals = 0
        # The first windows of this backward, and of the last one that had gradients.
        self._pass_began = self._latest_pass_began = 0
        self._awaits_end = False
        self._frozen_is_outdated: bool | None = None
        self._vote.begin_step()

    def note_gradient(self, index: int) -> None:
        if self.is_paused:
            return
        self._await_end()
        self.arrivals, self._latest_pass_began = self.arrivals + 1, self._pass_began
        self._counts[index] += 1
        self._last[index] = self._window, self.arrivals
        self._advance(is_closing=False)

    def before_collective(self) -> None:
        if not self.is_paused and not self._is_starting and backward_depth():
            self._await_end()
            self._close_window()

    def after_failure(self) -> None:
        """Does what the other ranks have done by the end of their backward."""
        self._awaits_end = False
        if not self.is_paused:
            self._close_all_windows()

    def start_the_rest(self) -> None:
        """Starts what is left, so that all ranks start every bucket, whatever backward did."""
        while self.is_armed:
            self._start_next()

    def abandon(self) -> None:
        """Frees the buckets. A rank whose garbage is collected later will still start them."""
        self._blank_starts = [each.blank_start() for each in self._buckets]
        self._buckets = []

    def is_outdated(self) -> bool:
        """Whether a bucket has changed since it started. It waits for backward to finish."""
        if self._frozen_is_outdated is not None:
            return self._frozen_is_outdated
        now = [ops.Fingerprint(self._buckets[index].tensor) for index in self._fingerprints]
        return list(map(int, now)) != list(map(int, self._fingerprints.values()))

    def freeze_is_outdated(self) -> None:
        """Fixes `is_outdated` now, for a caller that will scale buckets and sums alike."""
        self._frozen_is_outdated = self.is_outdated()

    def join(self) -> bool:
        """Makes the device wait for the early sums. Returns whether there are any."""
        self._stream.join()
        return bool(self._fingerprints)

    def learn(self, plan: ReducePlan) -> None:
        """Agrees on the next steps' order, from this one. Every rank must call it."""
        places = []
        own = [self._latest_pass_began, _has_uneven_backward(plan)]
        heard = collectives.all_gather_json(own, plan.layout.groups["stage"])
        begins, is_uneven = map(max, zip(*heard, strict=True))
        for number, axis in enumerate(SUM_AXES):
            indices = [index for index, each in enumerate(self._buckets) if each.kind.axis == axis]
            last = [self._last[index] for index in indices]
            on_ranks = zip(*collectives.all_gather_json(last, plan.sums[axis].group), strict=True)
            for index, (window, arrival) in zip(indices, map(max, on_ranks), strict=True):
                places.append(
                    (math.inf if window < 0 else max(window, begins), arrival, number, index)
                )
        self._learnt = [] if is_uneven else [(each[0], each[-1]) for each in sorted(places)]
        self._last_pass_begins = begins
        self._expected = list(map(max, self._expected, self._counts))
        self._become_newest()

    def _become_newest(self) -> None:
        global _newest
        _newest = self
        collectives.announce[:] = [self.before_collective]
        after_failed_backward(_after_failure)

    def _advance(self, is_closing: bool) -> None:
        while self.is_armed and _newest is self:
            window, index = self._order[self._started]
            is_ready = is_closing or self._counts[index] >= self._expected[index]
            if window > self._window or (window == self._window and not is_ready):
                return
            self._start_next()

    def _close_window(self) -> None:
        self._advance(is_closing=True)
        self._window += 1

    def _close_all_windows(self) -> None:
        """Leaves only the buckets that get no gradient from backward, which start at the step."""
        while self.is_armed and _newest is self and self._order[self._started][0] < math.inf:
            self._start_next()

    def _start_next(self) -> None:
        if not self._vote.is_complete():
            self._order = []
            return
        index, self._started = self._order[self._started][1], self._started + 1
        if self._buckets:
            self._prepare(index)
            self._fingerprints[index] = ops.Fingerprint(self._buckets[index].tensor)
        self._is_starting = True
        try:
            with self._stream.branching(), without_auto_cast():
                self._buckets[index].start() if self._buckets else self._blank_starts[index]()
        finally:
            self._is_starting = False

    def _await_end(self) -> None:
        if not self._awaits_end:
            self._awaits_end = True
            if self.is_armed and self._pass_began >= self._last_pass_begins:
                self._vote.answer()
            after_this_backward(self._end)

    def _end(self) -> None:
        self._awaits_end = False
        if backward_depth() < 2:  # or it is only that of a recomputed part
            self._close_window()
            if self._pass_began >= self._last_pass_begins:
                self._close_all_windows()
            self._pass_began = self._window


def _has_uneven_backward(plan: ReducePlan) -> bool:
    """Whether experts are layers of their own, on several ranks. Then no bucket starts early.

    A rank leaves out its idle ones, so backward takes another order on each. And the all-to-all
    around them is the user's, so nothing shows on which side of it a bucket would start.
    """
    has_layers = any(spec.expert and not spec.stacked for spec in plan.parallel.specs)
    is_spread = plan.layout.ep * plan.layout.expert_tp > 1
    return (has_layers and is_spread) or expert_lists.are_any_spread()


def _after_failure() -> None:
    if _newest is not None and backward_depth() < 2:
        _newest.after_failure()


PATIENCE = 2.0  # seconds, after which a rank that is late only costs the step its overlap


class OverlapVote:
    """Decides, through a TCP store, whether all ranks of a stage overlap in this step.

    It is one number: 1 for each rank that is in backward, and more than all those for a veto.
    """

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
