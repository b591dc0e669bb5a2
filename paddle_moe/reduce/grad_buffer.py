"""Keeps DistributedOptimizer's gradients in flat buckets, from backward to the step."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import repeat

import numpy as np
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle import callers
from paddle_moe._paddle.runtime import current_device
from paddle_moe._paddle.tensors import (
    after_this_backward,
    drop_own_gradients,
    flat_view,
    own_gradient,
)
from paddle_moe.comm.handshake import Flag
from paddle_moe.layout import records
from paddle_moe.layout.grid import Grid
from paddle_moe.reduce import buckets, grad_hooks, gradient_view
from paddle_moe.reduce.buckets import FlatBucket
from paddle_moe.reduce.overlap import Overlap, can_overlap
from paddle_moe.reduce.plan import Mask, ReducePlan
from paddle_moe.reduce.reduction_state import ReductionState


class GradBuffer:
    """Stores gradients in flat buckets, as a Reducer's `Storage`. `grid` gives the ZeRO groups."""

    def __init__(self, plan: ReducePlan, grid: Grid, widens: bool, overlaps: bool) -> None:
        self._plan, self._widens = plan, widens
        self._may_learn = overlaps = overlaps and can_overlap(plan.layout.world)
        self.buckets = buckets.make_buckets(plan, grid, widens, "buckets" if overlaps else "")
        self.device = self.buckets[0].device if self.buckets else current_device()
        self.partitions = {
            position: (range(own.begin, own.begin + own.size), bucket.zero_group.nranks)
            for bucket in self.buckets
            if bucket.is_scattered
            for position, own in bucket.own_elements().items()
        }
        self.reduction_state = ReductionState(plan, self.partitions, is_for_steps=True)
        myself = weakref.proxy(self)  # a cycle would keep old buckets until the next collection
        self.overlap = (
            Overlap(plan, self.buckets, lambda at: myself.prepare(at)) if overlaps else None
        )
        if self.overlap is not None:
            weakref.finalize(self, self.overlap.abandon).atexit = False
        self.is_replaced = False  # for some parameters, by other buckets or another optimizer
        self.is_reduced = False
        self._views: dict[int, gradient_view.GradientView] = {}
        self._bucket_of: dict[int, int] = {}
        self._is_widened = np.zeros_like(plan.is_member)
        self._held_back: list[gradient_view.GradientView] = []
        grad_hooks.flush_stores(plan.members(), is_replaced=True)
        for index, bucket in enumerate(self.buckets):
            for position, _, size, offset in bucket.spans:
                parameter = plan.parameters[position]
                self._is_widened[position] = buckets.is_widened(parameter, widens)
                flat = flat_view(bucket.tensor, range(offset, offset + size))
                view = gradient_view.GradientView(parameter, flat, bool(self._is_widened[position]))
                self._views[position], self._bucket_of[position] = view, index
                grad_hooks.set_store(parameter, self, position)

    def find_gradients(self) -> tuple[Mask, int]:
        self.flush_buckets(is_replaced=False)
        self.reduction_state.require_unambiguous()
        self.collect_gradients()
        states = np.frombuffer(self._plan.parameters.gradient_states(self.device), np.uint8)
        self._has_own = states > 0
        if (overlap := self.overlap) is None:
            return self._has_own, 0
        flags = Flag.OUTDATED * overlap.is_outdated()
        if self._may_learn and overlap.arrivals:
            flags |= Flag.SAW_BACKWARD | Flag.NO_OVERLAP * self._has_other_reducers()
        return self._has_own, flags

    def fill(self, has_gradient: Mask) -> None:
        for position in np.flatnonzero(has_gradient & ~self._has_own).tolist():
            if position in self._views:
                self._views[position].attach()

    @contextmanager
    def summed(self, flags: int) -> Iterator[None]:
        has_started = self.overlap is not None and self.overlap.join()
        is_wasted = has_started and bool(flags & Flag.OUTDATED)
        for bucket in self.buckets:
            bucket.finish() if has_started and not is_wasted else bucket.reduce()
        if self.overlap is not None:
            if self._may_learn and flags & Flag.SAW_BACKWARD:
                self._may_learn = False
                if not flags & Flag.NO_OVERLAP:
                    self.overlap.learn(self._plan)
            self.overlap.begin_step(is_wasted)
        self.is_reduced = True
        yield

    def collect_gradients(self) -> None:
        """Brings all of this rank's gradients into the buckets, and starts those that are due."""
        self.flush_buckets(is_replaced=False)
        self.reduction_state.reopen()  # first, as it takes a moved gradient for a new one
        for bucket in self.buckets:
            self._collect_bucket(bucket)

    def for_scaling(self, step_follows: bool) -> list[Tensor]:
        """The gradients for a scaler. If nothing can come before the step, their early sums too."""
        self.collect_gradients()
        tensors = [each.tensor for each in self.buckets]
        if step_follows and self.overlap is not None and self.overlap.join():
            self.overlap.freeze_is_outdated()
            tensors += [each.early_sum for each in self.buckets if each.early_sum is not None]
        return tensors

    def prepare(self, index: int) -> None:
        """Readies a bucket for an early start. The step raises later for a bad gradient."""
        # With no backward since the last step, `find_gradients` must check for stale ones first.
        if self.is_replaced or self.is_reduced:
            return
        self.reduction_state.reopen([span.position for span in self.buckets[index].spans])
        with suppress(TypeError, ValueError):
            self._collect_bucket(self.buckets[index])

    def clear(self, set_to_zero: bool) -> None:
        self.reduction_state.clear()
        self.is_reduced = False
        if not set_to_zero:
            drop_own_gradients(self._plan.members())
            widened = self._plan.members(self._is_widened)
            deque(map(setattr, widened, repeat("main_grad"), repeat(None)), maxlen=0)
            return
        for bucket in self.buckets:
            for position in bucket.route.misplaced(bucket.tensor)[0]:
                if self._is_widened[position]:
                    drop_own_gradients([self._plan.parameters[position]])
                self._views[position].attach()
            ops.copy_scale_add(None, bucket.tensor)

    def release(self, drops_gradients: bool = False) -> None:
        """Lets go of the parameters that still live here, whose gradients keep a bucket alive."""
        positions, self._views, self.is_replaced = list(self._views), {}, True
        for position in filter(self._stores, positions):
            parameter = self._plan.parameters[position]
            if drops_gradients:
                parameter.clear_gradient(False)
            gradient_view.narrow(parameter)
        self._leave_if_done()

    def reduced_span(self, parameter: Tensor) -> range | None:
        """The elements of its gradient that hold the sum. None unless a step has just made it."""
        store = grad_hooks.hook_state_of(parameter).store
        if not self.is_reduced or store is None:
            return None
        return self.partitions.get(store[1], (range(int(parameter.size)),))[0]

    def before_backward(self, number: int, too_late: bool) -> None:
        self.is_reduced = False
        if (view := self._views.get(number)) is None:
            return
        if self._widens and view.has_been_halved():  # new buckets come only with the next step
            view.widen()
            self._is_widened[number] = True
        if view.is_widened:
            view.take_in()

    def after_backward(self, number: int) -> None:
        if (view := self._views.get(number)) is not None and (view.is_widened or view.is_large):
            if view.is_widened and records.read(self._plan.parameters[number]).data_parallel:
                # Until backward ends, DataParallel may write to the gradient from another stream.
                if not self._held_back:
                    after_this_backward(self._take_in_held_back)
                self._held_back.append(view)
            else:
                view.take_in()
        if self.overlap is not None:
            self.overlap.note_gradient(self._bucket_of[number])
        if not self._views:
            self._leave_if_done()

    def after_setting(self, number: int) -> None:
        self.is_reduced = False
        if number in self._views and self._is_widened[number]:
            self._plan.parameters[number].main_grad = None

    def missing_gradient(self, number: int) -> Tensor | None:
        """A gradient for Paddle's helpers and optimizers, which pass over a `grad` of None."""
        parameter = self._plan.parameters[number]
        if number not in self._views or getattr(parameter, "main_grad", None) is None:
            return None
        if callers.in_gradient_helper():
            return parameter.main_grad
        if not gradient_view.has_users_main_grad(parameter) and callers.in_paddles_step():
            self.flush_buckets(is_replaced=True)
            del self._views[number]
            gradient_view.narrow(parameter)
        return own_gradient(parameter)

    def take_in(self, number: int) -> None:
        if number in self._views:
            self._views[number].take_in()

    def flush_buckets(self, is_replaced: bool) -> None:
        self.is_replaced |= is_replaced
        if self.overlap is not None:
            self.overlap.start_the_rest()

    def _stores(self, position: int) -> bool:
        return grad_hooks.store_of(self._plan.parameters[position]) is self

    def _leave_if_done(self) -> None:
        """Leaves the parameters, unless a rank that still has its optimizer will start buckets."""
        if self.overlap is not None and self.overlap.is_armed:
            return
        if self.overlap is not None:
            self.overlap.join()
        for position in filter(self._stores, self._bucket_of):
            grad_hooks.hook_state_of(self._plan.parameters[position]).store = None

    def _has_other_reducers(self) -> bool:
        """Whether others' collectives would come between ours, in another order on each rank."""
        has_fleets_ties = any(each.fleets_sums for each in self._plan.specs.values())
        return has_fleets_ties or any(records.read(p).data_parallel for p in self._plan.members())

    def _take_in_held_back(self) -> None:
        while self._held_back:
            self._held_back.pop().take_in()

    def _collect_bucket(self, bucket: FlatBucket) -> None:
        loose, missing = bucket.route.misplaced(bucket.tensor)
        for position in filter(self._views.__contains__, loose):
            self._views[position].take_in()
        if missing:
            bucket.route.pack(bucket.tensor)  # which gives those zeros
