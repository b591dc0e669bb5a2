"""The one reduction, behind `sync_gradients` and `DistributedOptimizer`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Generic, Protocol, TypeVar

from paddle_moe._paddle.tensors import keep_adding_to_gradients
from paddle_moe.comm import collectives
from paddle_moe.comm.late import FIRST_STEPS
from paddle_moe.reduce import audit, handshake, tracking
from paddle_moe.reduce.copies import Mean
from paddle_moe.reduce.handshake import Flag
from paddle_moe.reduce.ledger import Ledger
from paddle_moe.reduce.packed import Sum, buckets_of
from paddle_moe.reduce.plan import Mask, Plan


class Storage(Protocol):
    """The place of the gradients: anywhere, or in flat buckets."""

    device: int
    ledger: Ledger

    def look(self) -> tuple[Mask, int]:
        """Which parameters have a gradient on this rank, and its flags. It raises to refuse."""

    def fill(self, has_gradient: Mask) -> None:
        """Gives zeros to those that have one only on other ranks."""

    def summed(self, flags: int) -> AbstractContextManager[None]:
        """A context in which the sums are done, and every gradient is dense and on the device."""


_Storage = TypeVar("_Storage", bound=Storage)


class Reducer(Generic[_Storage]):
    """Reduces a plan's gradients. Every rank makes it, and calls `agree` and `reduce` in turn."""

    has_gradient: Mask  # on any rank

    def __init__(self, plan: Plan, make_storage: Callable[[Plan], _Storage]) -> None:
        self.plan, self.storage = plan, make_storage(plan)
        self._means = [
            Mean(bucket, batch, plan)
            for batch in plan.copies
            for bucket in buckets_of(batch, plan.parameters)
        ]
        self._ties = Sum(plan.tied, plan.parameters, 1)
        self._late_error: Exception | None = None
        self._count = self.flags = 0

    def agree(self, flags: int = 0) -> bool:
        """Shakes hands. False if a rank needs a new plan. If one refuses, all raise unchanged."""
        plan, refusal, self._late_error = self.plan, self._late_error, None
        if not self.storage.ledger.is_current:
            tracking.make_way(plan.members())
        try:
            own, more = self.storage.look()
        except (TypeError, ValueError, RuntimeError) as error:
            own, more, refusal = plan.is_member, 0, error
        answer = plan.agree(own, flags | more | Flag.REFUSES * (refusal is not None))
        if answer is None:
            return False
        self.flags, self.has_gradient = answer
        if self.flags & Flag.REFUSES:
            collectives.raise_together(refusal, plan.layout.world)
        if self._count == 0:
            audit.require_sound(plan)
        elif self._count < FIRST_STEPS or self._count % audit.PERIOD == 0:
            audit.require_close(plan)
        self.storage.fill(self.has_gradient)
        keep_adding_to_gradients(plan.members(self.has_gradient & ~own))
        return True

    def reduce(self) -> None:
        plan, storage = self.plan, self.storage
        is_early = self._count < FIRST_STEPS
        storage.ledger.open()
        with storage.summed(self.flags):
            means = [] if self.flags & Flag.SPOILT else self._means
            errors = [each.run(storage.device, is_early) for each in means]
            self._ties.run(storage.device)
        storage.ledger.close(self.has_gradient, storage.device)
        error = next(filter(None, errors), None)
        if is_early and plan.layout.tp * plan.layout.expert_tp > 1:
            collectives.raise_together(error, plan.layout.world)
        self._count, self._late_error = self._count + 1, error  # for the next handshake


def agreed(
    reducer: Reducer[_Storage] | None,
    given: object,
    plan_anew: Callable[[], Reducer[_Storage]],
    flags: int = 0,
) -> Reducer[_Storage]:
    """The reducer that all ranks have agreed on: this one, or if any has none, a new one."""
    if reducer is None:
        tracking.make_way(given if isinstance(given, list) else ())
        handshake.ask_for_a_new_plan()
    elif reducer.agree(flags):
        return reducer
    return agreed(plan_anew(), given, plan_anew, flags | Flag.NEWS)
