"""The reducer for gradients that live in flat buckets, from backward to the step."""

from collections import deque
from functools import cached_property, partial
from itertools import compress, repeat

import numpy as np

from paddle_moe import _paddle
from paddle_moe.layout.names import name_of
from paddle_moe.reduce import flat_buckets, overlap
from paddle_moe.reduce.buckets import Span
from paddle_moe.reduce.flat_buckets import FlatBucket
from paddle_moe.reduce.plan import Mask, Plan
from paddle_moe.reduce.reducer import Reducer
from paddle_moe.reduce.views import GradientView

_CLEAR_FIRST = "Call optimizer.clear_grad() after each step"


class FlatReducer(Reducer):
    """Every rank must make it."""

    steps_weights = True
    refusal: Exception | None  # of this step, to be raised on all ranks

    def __init__(self, plan: Plan, widen: bool, overlaps: bool) -> None:
        super().__init__(plan)
        overlaps = overlaps and overlap.can_overlap(plan.layout.world)
        self.buckets = flat_buckets.make_buckets(plan, widen, "buckets" if overlaps else "")
        self.ledger.open()
        self.device = self.buckets[0].device if self.buckets else _paddle.current_device()
        self._stream = _paddle.SideStream(self.device if overlaps else _paddle.HOST)
        self.schedule = overlap.Schedule(self.buckets, self._start_early, self._stream.join)
        self.overlaps, self._widens = overlaps, widen
        self.is_replaced = False  # by another optimizer's, for some of its parameters
        self.views: dict[int, GradientView] = {}
        self._everyone = [plan.parameters[position] for position in range(len(plan.parameters))]
        self._is_widened = np.zeros_like(plan.is_member)
        self._is_padded = np.zeros_like(plan.is_member)  # with zeros, to start a bucket early
        self._begin_step()
        for index, bucket in enumerate(self.buckets):
            for span in bucket.spans:
                self._add_view(index, bucket, span)
        if not overlaps:
            self.schedule.stop()

    @property
    def has_main_grads(self) -> bool:
        return bool(self._is_widened.any())

    @cached_property
    def is_in_data_parallel(self) -> bool:
        is_alone = self.plan.layout.world_size == 1
        return not is_alone and not self.plan.ids.isdisjoint(_paddle.data_parallel_ranks())

    def is_shared_with_other_reducers(self) -> bool:
        """Those would work on buckets that overlap has begun to reduce."""
        has_fleets_ties = any(each.fleets_sums for each in self.plan.marks.values())
        return not self.ledger.is_current or has_fleets_ties or self.is_in_data_parallel

    def wait(self) -> None:
        """For the buckets that have started. On a GPU it is the stream that waits."""
        self._stream.join()

    def settle(self) -> None:
        """Brings all of this rank's gradients into the buckets. It does not communicate."""
        self.wait()
        for bucket in self.buckets:
            self._settle(bucket)

    def look(self) -> Mask:
        """Which parameters have a gradient on this rank. Every rank must call it."""
        self.schedule.start_the_rest()
        self.settle()
        if self._started and not self.ledger.is_current:
            self.refusal = RuntimeError(
                "sync_gradients was called on gradients that DistributedOptimizer had begun to "
                "reduce. Leave that call out."
            )
        states = np.frombuffer(self.plan.parameters.gradient_states(self.device), np.uint8)
        self._is_attached = states > 0
        return self._is_attached & ~self._is_padded

    def attach(self, has_gradient: Mask) -> None:
        """After `look`, for those that have one on any rank."""
        for position in np.flatnonzero(has_gradient & ~self._is_attached).tolist():
            if position in self.views:
                self.views[position].attach()
        self._detach(self._is_padded & ~has_gradient)

    def reduce(self, again: bool) -> None:
        """With `again`, also the buckets that have been, as some rank has added to one since."""
        self.before_sums()
        for bucket in self.buckets:
            if again:
                bucket.reopen()
            if bucket.share is None:
                bucket.reduce()
        self.after_sums(self.device)
        for bucket in self.buckets:
            bucket.share = (bucket.share or 0) / bucket.kind.stages
        self._begin_step()

    def give_up_step(self) -> None:
        """The gradients are this rank's own again, for a step that was refused or planned anew."""
        self.wait()
        for bucket in self._started:
            bucket.reopen()
        self._is_padded[:] = False  # they hold a share of the others' now
        self._begin_step(had_backward=self._had_backward)

    def clear(self, set_to_zero: bool) -> None:
        self._stream.join()
        self.is_outdated |= bool(self._started)
        self._detach(self._is_padded if set_to_zero else self.plan.is_member)
        for bucket in self.buckets:
            for position in bucket.route.misplaced(bucket.tensor)[0]:
                if self._is_widened[position]:
                    _paddle.drop_own_gradients([self._everyone[position]])
                self.views[position].attach()
            if set_to_zero:
                bucket.clear()
            bucket.share = None
        self.refusal = None

    def make_local(self) -> None:
        for bucket in self.buckets:
            bucket.reopen()

    def hand_over(self, successor: "FlatReducer") -> None:
        """A gradient of a parameter that it does not have would keep a whole bucket alive."""
        has_left = [id(each) not in successor.plan.ids for each in self._everyone]
        self._detach(self.plan.is_member & np.array(has_left, bool))

    def release(self) -> None:
        self.schedule.stop()
        for view in self.views.values():
            view.release()
        self.views.clear()

    def _begin_step(self, had_backward: bool = False) -> None:
        self.schedule.begin_step()
        self.is_outdated = False  # whether a bucket has changed after its early start
        self.refusal = None
        self._started: set[FlatBucket] = set()
        self._arrived: set[int] = set()
        self._held_back: list[GradientView] = []
        self._had_backward = had_backward

    def _add_view(self, index: int, bucket: FlatBucket, span: Span) -> None:
        parameter = self.plan.parameters[span.position]
        is_widened = self._is_widened[span.position] = flat_buckets.is_widened(
            parameter, self._widens
        )
        view = self.views[span.position] = GradientView(parameter, bucket.tensor, span, is_widened)
        view.before_backward = partial(self._before_backward, bucket, span.position, view)
        view.after_backward = partial(self._after_backward, index, span.position, view)
        view.on_replacement = partial(setattr, self, "is_replaced", True)
        view.reduced_part_of_bucket = partial(self._reduced_part, bucket)

    def _reduced_part(self, bucket: FlatBucket) -> range | None:
        return None if bucket.share is None or bucket in self._started else bucket.own

    def _before_backward(
        self, bucket: FlatBucket, position: int, view: GradientView, too_late: bool
    ) -> None:
        self._had_backward = True
        if self._widens and view.has_been_halved:  # new buckets come only with the next step
            view.widen()
            self._is_widened[position] = True
        if bucket.share is not None:
            if (
                too_late
                and view.main_grad_is_users
                and (bucket in self._started or not bucket.is_as_if_local)
            ):
                self.refusal = RuntimeError(
                    f"A main_grad hook has added to gradients that were reduced. {_CLEAR_FIRST}, "
                    "and run every backward but the last inside optimizer.no_sync()."
                )
            self._reopen(bucket)
        view.take_in()

    def _after_backward(self, index: int, position: int, view: GradientView) -> None:
        if view.is_widened and self.is_in_data_parallel:
            # Until backward ends, DataParallel may write to the gradient from another stream.
            if not self._held_back:
                _paddle.after_this_backward(self._take_in_held_back)
            self._held_back.append(view)
        else:
            # After clear_gradient, Paddle replaces a gradient. Others' may be in its place.
            view.take_in(
                adds=self.buckets[index] in self._started and position not in self._arrived
            )
        self._arrived.add(position)
        self._is_padded[position] = False
        self.schedule.note_gradient(index)

    def _take_in_held_back(self) -> None:
        while self._held_back:
            self._held_back.pop().take_in()

    def _reopen(self, bucket: FlatBucket) -> None:
        if bucket in self._started:
            self._stream.join()
            self.is_outdated = True
        bucket.reopen()

    def _settle(self, bucket: FlatBucket) -> list[int]:
        """Returns the positions without a gradient."""
        loose, missing = bucket.route.misplaced(bucket.tensor)
        is_last_steps = bucket not in self._started and not bucket.is_as_if_local
        if is_last_steps and not self._had_backward and _has_values(bucket, {*loose, *missing}):
            # They may be the last step's, or new ones that were written into their place.
            self.refusal = RuntimeError(
                f"These gradients have been through a step. {_CLEAR_FIRST}."
            )
            return missing
        if loose and bucket in self._started and not bucket.is_as_if_local:
            self._doubts.append(
                f"The gradient of parameter '{name_of(self._everyone[loose[0]])}' was set by hand "
                "after overlap had begun to reduce it. If it was computed from the one before, it "
                "is wrong. Run the last backward inside no_sync() too, or pass overlap=False."
            )
        if bucket not in self._started or loose or missing:
            self._reopen(bucket)
        try:
            for position in loose:
                self.views[position].take_in()
                self._is_padded[position] = False
            if missing:
                bucket.route.pack(bucket.tensor)
        except (TypeError, ValueError) as error:
            self.refusal = error
        return missing

    def _start_early(self, bucket: FlatBucket) -> None:
        for position in self._settle(bucket):
            self.views[position].attach()
            self._is_padded[position] = True
        self._started.add(bucket)
        with self._stream.branching():
            bucket.reduce()

    def _detach(self, which: Mask) -> None:
        _paddle.drop_own_gradients(compress(self._everyone, which.tobytes()))
        widened = compress(self._everyone, (which & self._is_widened).tobytes())
        deque(map(setattr, widened, repeat("main_grad"), repeat(None)), maxlen=0)
        self._is_padded[:] = False


def _has_values(bucket: FlatBucket, but_for: set[int]) -> bool:
    squares = bucket.route.squares(bucket.tensor).tolist()
    return any(
        each != 0 and s.position not in but_for
        for s, each in zip(bucket.spans, squares, strict=True)
    )
