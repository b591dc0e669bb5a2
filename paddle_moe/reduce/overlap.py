"""When each bucket starts to reduce, if that is to overlap with backward.

A parameter may get its gradient on one rank only. If a bucket simply started once it was full,
ranks would start it on different sides of a layer's collective, and deadlock. So backward is cut
into windows, by those collectives and by its end. In the first step, ranks agree on a window and a
place in the order for each bucket. It starts as soon as it is full and in turn, or else when its
window closes. A gradient that comes later makes the step reduce again.
"""

import math
import weakref
from collections.abc import Callable

from paddle_moe import _paddle
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.reduce.flat_buckets import FlatBucket
from paddle_moe.reduce.plan import AXES_TO_SUM, Plan

_schedules: "weakref.WeakSet[Schedule]" = weakref.WeakSet()


def can_overlap(world: Group) -> bool:
    """gloo's calls block, so an early start would gain nothing."""
    return world.nranks > 1 and not collectives.is_gloo(world)


def before_collective_in_backward() -> None:
    for each in list(_schedules):
        each.close_window()


class Schedule:
    def __init__(
        self,
        buckets: list[FlatBucket],
        start: Callable[[FlatBucket], None],
        join: Callable[[], None],
    ) -> None:
        self._buckets, self._start, self._join = buckets, start, join
        self._order: list[tuple[float, int]] = []  # the window and the index of each bucket
        self._expected = [len(each.spans) for each in buckets]
        self._awaits_end = self._is_replaced = self._has_stopped = self.is_paused = False
        self.begin_step()
        self._replace_others()  # which the garbage collector may have ended on some ranks only
        _schedules.add(self)

    def begin_step(self) -> None:
        self._window = self.arrivals = self.started = 0
        self._counts = [0] * len(self._buckets)
        self._last = [(-1, 0)] * len(self._buckets)

    def note_gradient(self, index: int) -> None:
        if self.is_paused or self._has_stopped:
            return
        self._await_end()
        self.arrivals += 1
        self._counts[index] += 1
        self._last[index] = self._window, self.arrivals
        self._advance()

    def close_window(self) -> None:
        if not self.is_paused:
            self._await_end()
            self._window += 1
            self._advance()

    def start_the_rest(self) -> None:
        """So every rank starts every bucket once a step, whatever its backward was like."""
        while self.started < len(self._order):
            self._start_next()

    def learn(self, plan: Plan) -> None:
        """From this step. Every rank must call it."""
        places = []
        for number, axis in enumerate(AXES_TO_SUM):
            indices = [index for index, each in enumerate(self._buckets) if each.kind.axis == axis]
            own = [self._last[index] for index in indices]
            on_ranks = zip(*collectives.all_gather_json(own, plan.sums[axis].group), strict=True)
            for index, (window, arrival) in zip(indices, map(max, on_ranks), strict=True):
                places.append((math.inf if window < 0 else window, arrival, number, index))
        self._replace_others()  # two could take turns differently on two ranks
        self._order = [(each[0], each[-1]) for each in sorted(places)]
        self._expected = list(map(max, self._expected, self._counts))

    def stop(self) -> None:
        _schedules.discard(self)
        self._order, self._has_stopped = [], True

    def _replace_others(self) -> None:
        for each in _schedules:
            each._is_replaced = each is not self

    def _advance(self) -> None:
        while self.started < len(self._order) and not self._is_replaced:
            window, index = self._order[self.started]
            is_full = self._counts[index] >= self._expected[index]
            if window > self._window or (window == self._window and not is_full):
                return
            self._start_next()

    def _start_next(self) -> None:
        self.started += 1
        self._start(self._buckets[self._order[self.started - 1][1]])

    def _await_end(self) -> None:
        if not self._awaits_end:
            self._awaits_end = True
            _paddle.after_this_backward(self._end)

    def _end(self) -> None:
        self.close_window()
        self._awaits_end = False
        # Else this is the backward of a recomputed part, or of an earlier micro-batch.
        if all(window == math.inf for window, _ in self._order[self.started :]):
            self._join()
