"""Defines `sync_gradients`, and the Reducer that it shares with `DistributedOptimizer`."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Generic, Protocol, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import keep_adding_to_gradients
from paddle_moe.comm import collectives, handshake
from paddle_moe.comm.deferred_read import FIRST_STEPS, DeferredReads
from paddle_moe.comm.handshake import Flag
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.layout.replica_check import (
    TOLERANCE,
    Comparison,
    Divergence,
    Samples,
    WeightChecksum,
    differing_rates,
    divergence_message,
    find_diverged,
    squares_of,
)
from paddle_moe.reduce import first_step, grad_hooks
from paddle_moe.reduce.packed import (
    GradAllReduce,
    TpReplicaAverage,
    UnbufferedGrads,
    buckets_of,
    require_reducible,
)
from paddle_moe.reduce.plan import Mask, ReducePlan, as_list
from paddle_moe.reduce.reduction_state import ReductionState

# Steps between two comparisons of whole weights, for a change that the checksum's sample missed.
FULL_CHECK_PERIOD = 500


class Storage(Protocol):
    """Holds the gradients for a Reducer: UnbufferedGrads, or a GradBuffer."""

    device: int
    reduction_state: ReductionState

    def find_gradients(self) -> tuple[Mask, int]:
        """Returns which parameters have a gradient here, and this rank's flags. It may raise."""

    def fill(self, has_gradient: Mask) -> None:
        """Gives zeros to those that have one only on other ranks."""

    def summed(self, flags: int) -> AbstractContextManager[None]:
        """A context in which the sums are done, and every gradient is dense and on the device."""


_Storage = TypeVar("_Storage", bound=Storage)


class Reducer(Generic[_Storage]):
    """Reduces a plan's gradients. Every rank makes it, and calls `agree` and `reduce` in turn."""

    has_gradient: Mask  # on any rank

    def __init__(self, plan: ReducePlan, make_storage: Callable[[ReducePlan], _Storage]) -> None:
        self.plan, self.storage = plan, make_storage(plan)
        self._means = [
            TpReplicaAverage(bucket, batch, plan)
            for batch in plan.tp_replicas
            for bucket in buckets_of(batch, plan.parameters)
        ]
        self._ties = GradAllReduce(plan.tied, plan.parameters, 1)
        self._late_error: Exception | None = None
        self._count = self.flags = 0
        self._checksum = WeightChecksum(plan.parallel.topology)
        self._unread: DeferredReads[tuple[ops.Download, Samples]] = DeferredReads()
        self._has_diverged = False
        stages = dict(enumerate(plan.stages.get(position, 2) for position in plan.specs))
        members = [plan.parameters[position] for position in plan.specs]
        self._checksum.follow(members, list(plan.specs.values()), stages)

    def agree(self, flags: int, rate: float) -> bool:
        """The step's handshake, after which all ranks raise if any has an error.

        Returns False if a rank needs a new plan.
        """
        plan, error, self._late_error = self.plan, self._late_error, None
        if not self.storage.reduction_state.is_current:
            grad_hooks.flush_stores(plan.members())
        try:
            own, more = self.storage.find_gradients()
        except (TypeError, ValueError, RuntimeError) as found:
            own, more, error = plan.is_member, 0, found
        has_others = plan.layout.world_size > 1
        parts, samples = self._due_checksum() if has_others else ([0.0, 0.0], None)
        answer = plan.agree(own, flags | more | Flag.ERROR * (error is not None), [*parts, rate])
        if answer is None:
            return False
        self.flags, self.has_gradient, heard = answer
        if self.flags & Flag.ERROR:
            collectives.raise_together(error, plan.layout.world)
        if has_others:
            self._require_equal_replicas(heard, samples)
        self.storage.fill(self.has_gradient)
        keep_adding_to_gradients(plan.members(self.has_gradient & ~own))
        return True

    def reduce(self) -> None:
        plan, storage = self.plan, self.storage
        is_early = self._count < FIRST_STEPS
        storage.reduction_state.open()
        with storage.summed(self.flags):
            means = [] if self.flags & Flag.FOUND_INF else self._means
            errors = [each.run(storage.device, is_early) for each in means]
            if plan.ties:
                self._ties.run(storage.device)
        storage.reduction_state.close(self.has_gradient, storage.device)
        error = next(filter(None, errors), None)
        if is_early and plan.layout.tp * plan.layout.expert_tp > 1:
            collectives.raise_together(error, plan.layout.world)
        self._count, self._late_error = self._count + 1, error  # for the next handshake

    def _due_checksum(self) -> tuple[list[float], Samples | None]:
        """Starts this step's checksum. Returns this one, or on a GPU that of some steps ago."""
        samples = self._checksum.add_to(parts := ops.zeros([2], "float64", self.storage.device), 0)
        at_once = self._count < FIRST_STEPS or self._has_diverged
        device = collectives.wire_device(self.plan.layout.world)
        due = list(self._unread.put((ops.Download(parts), samples), device, at_once))
        return (due[-1][0].values(), due[-1][1]) if due else ([0.0, 0.0], None)

    def _require_equal_replicas(self, heard: NDArray[np.float64], samples: Samples | None) -> None:
        """`heard` has each rank's two parts of the checksum, and its learning rate."""
        plan, (positive, negative, rates) = self.plan, heard.T.tolist()
        if self._count == 0:
            first_step.require_valid_set_up(plan)
        sums = math.fsum(positive), math.fsum(negative)
        problem = "" if samples is None else self._checksum.find_problem(sums, samples)
        if len(set(rates)) > 1:
            problem = differing_rates(dict(enumerate(rates)), plan.parallel.topology) or problem
        if (
            not problem
            and self._count % FULL_CHECK_PERIOD == 0
            and (self._count or plan.layout.pp > 1)
        ):
            problem = next(map(divergence_message, self._compare_whole_weights()), "")
        self._has_diverged = bool(problem)
        if problem:
            raise ValueError(problem)

    def _compare_whole_weights(self) -> list[Divergence]:
        plan, own = self.plan, {}
        squares = squares_of([plan.parameters[position] for position in plan.specs])
        for (position, spec), total in zip(plan.specs.items(), squares, strict=True):
            place, ranks = plan.places[position], plan.parallel.topology.reduced_over(spec)
            own[place] = Comparison([total], plan.parallel.replicas(place, ranks), TOLERANCE)
        return find_diverged(plan.parallel, own, missing_is_zero=False)


def agreed(
    reducer: Reducer[_Storage] | None,
    given: object,
    plan_anew: Callable[[], Reducer[_Storage]],
    flags: int = 0,
    rate: float = 0.0,
) -> Reducer[_Storage]:
    """The reducer that all ranks have agreed on: this one, or if any has none, a new one."""
    if reducer is None:
        grad_hooks.flush_stores(given if isinstance(given, list) else ())
        handshake.ask_for_a_new_plan()
    elif reducer.agree(flags, rate):
        return reducer
    return agreed(plan_anew(), given, plan_anew, flags | Flag.PARAMS_CHANGED, rate)


# A job may reduce several models, or one in several calls.
_recent: deque[Reducer[UnbufferedGrads]] = deque(maxlen=16)


@paddle.no_grad()
@without_auto_cast()
def sync_gradients(parameters: Iterable[Tensor], layout: Layout) -> None:
    """Reduces gradients over the ranks in place, for an optimizer that does not do that itself.

    Call it on every rank, between backward and the step. It reduces as `DistributedOptimizer` does,
    without ZeRO or overlap. Each rank's loss must be the mean over its own, equally large part of
    the batch.

    - A dense gradient is averaged over `dp`.
    - An expert's gradient is summed over its replicas, and divided by `dp`.
    - With `sequence_parallel`, a gradient is also summed over `tp`.
    - Any other replica is also averaged over `tp`, or in an expert over `expert_tp`, so that
      rounding cannot drive the weights apart. If such gradients differ by more than rounding, it
      raises an error.
    - A weight that is tied across pipeline stages is also summed over them, unless fleet's pipeline
      has done that. The stages' weights match by `shared_weight_name`, shape and order.
    - A gradient that only some ranks have counts as zero on the others, which receive the result.
      One that no rank has stays None.

    Calling it after each of several micro-batches gives what one call after the last does.

    The first call checks that replicas start equal, that all ranks list and freeze the same
    parameters with the same attributes, and that no partial gradient has been summed already. Every
    call compares a sample of the replicas' weights. Every 500th compares the sums of squares of the
    whole weights, and waits for the device.

    Args:
        parameters: A model, or its parameters with or without their names.
        layout: The parallel layout.

    Raises:
        TypeError: A gradient is sparse, a DistTensor, or not of a floating-point type.
        ValueError: The ranks list different parameters, or replicas have diverged.
        RuntimeError: A gradient was edited after an earlier call, so that a part of it would be
            reduced twice.
    """
    require_layout(layout)
    try:
        given, failure = as_list(parameters), None
    except Exception as error:  # in the user's generator
        given, failure = None, error
    of_layout = (each for each in _recent if each.plan.layout is layout)
    known = next((each for each in of_layout if each.plan.changes(given) is not None), None)

    def plan_anew() -> Reducer[UnbufferedGrads]:
        if known is not None and known in _recent:
            _recent.remove(known)
        collectives.raise_together(failure, layout.world)
        check = require_reducible if layout.world_size > 1 else id
        _recent.appendleft(
            Reducer(ReducePlan(given, layout, "sync_gradients", check), UnbufferedGrads)
        )
        return _recent[0]

    if layout.world_size > 1:
        agreed(known, given, plan_anew).reduce()
    elif known is None:
        plan_anew()  # only to check the arguments
