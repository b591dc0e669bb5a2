"""Follows each parameter through backward, so that its gradient is reduced exactly once.

A plain mean does no harm when it is taken twice, and DataParallel or fleet can take it for us. Any
other reduction is awaited from backward on, and a step without it raises.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.patches import around_gradients
from paddle_moe._paddle.tensors import (
    after_accumulation,
    before_accumulation,
    gradient_of,
    set_gradient,
)
from paddle_moe.layout import records
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.records import ByParameter
from paddle_moe.layout.spec import spec_of


class GradListener(Protocol):
    """Is told of a parameter's new gradients, by number. ReductionState and GradBuffer are such."""

    def before_backward(self, number: int, too_late: bool) -> None:
        """Hears of a new gradient: `too_late` if an earlier hook has added it to `main_grad`."""

    def after_setting(self, number: int) -> None:
        """The user has assigned to `grad`."""


class GradStore(GradListener, Protocol):
    """Owns the memory of a parameter's gradient, as a GradBuffer does."""

    def after_backward(self, number: int) -> None: ...

    def missing_gradient(self, number: int) -> Tensor | None:
        """What to give for a `grad` that is None."""

    def take_in(self, number: int) -> None:
        """Moves the gradient into its bucket. A missing one becomes zeros."""

    def flush_buckets(self, is_replaced: bool) -> None:
        """Starts all pending buckets for another reducer, which with `is_replaced` stays."""


@dataclass(eq=False)
class HookState:
    """Says whom a parameter's backward hooks must tell, and whether it needs our reducer."""

    key: int
    reduction_state: tuple[GradListener, int] | None = None
    store: tuple[GradStore, int] | None = None  # the buckets that its gradient lives in
    needs_reduction: bool = False  # other than a plain mean
    is_of_sharded_layer: bool = False
    has_after_hook: bool = False


hook_states: ByParameter[HookState] = ByParameter()
awaited: set[int] = set()  # the ids of those that may not be stepped as they are
steps = 0  # that any optimizer has taken
are_local = False  # whether `forward_backward` has left gradients unreduced since the last step


def hook_state_of(parameter: Tensor) -> HookState:
    """Returns a parameter's state, and adds its hook once, since none can be taken off again."""
    if (found := hook_states.get(parameter)) is None:
        found = hook_states.add(parameter, HookState(id(parameter)))
        weakref.finalize(parameter, awaited.discard, id(parameter))
        before_accumulation(parameter, partial(_before_backward, weakref.ref(found)))
        around_gradients(missing_gradient, _after_setting)
    return found


def set_store(parameter: Tensor, store: GradStore, number: int) -> None:
    found = hook_state_of(parameter)
    found.store = store, number
    if not found.has_after_hook:
        found.has_after_hook = True
        after_accumulation(parameter, partial(_after_backward, weakref.ref(found)))


def store_of(parameter: object) -> GradStore | None:
    found = hook_states.get(parameter)
    return found.store[0] if found and found.store else None


def give_zero_gradient(parameter: Tensor) -> None:
    """Gives it zeros if it has no gradient: in its bucket, if it has one, to save memory."""
    found = hook_states.get(parameter)
    if gradient_of(parameter) is None and found and found.store:
        found.store[0].take_in(found.store[1])
    if gradient_of(parameter) is None:
        dtype = "float32" if hasattr(parameter, "main_grad") else parameter.dtype
        set_gradient(parameter, paddle.zeros(parameter.shape, dtype))


def flush_stores(parameters: Iterable[object], is_replaced: bool = False) -> None:
    """Starts the pending buckets of these parameters, before something else reduces them."""
    bare = (each[-1] if isinstance(each, tuple) and each else each for each in parameters)
    for store in dict.fromkeys(filter(None, map(store_of, bare))):
        store.flush_buckets(is_replaced)


def expect_reduction(parameter: Tensor, layout: Layout, *, is_due: bool) -> None:
    """Follows a parameter that only our reducer may know how to reduce, from now if `is_due`."""
    if (found := hook_states.get(parameter)) is None or not found.is_of_sharded_layer:
        spec = spec_of(parameter)
        ranks = list(layout.grid.peers(spec.sum_axis, layout.rank))
        is_plain_mean = ranks == layout.dp_group.ranks and (len(ranks) == 1 or not spec.no_sync)
        if (is_plain_mean and not spec.is_tied) or parameter.stop_gradient:
            return
        found = hook_state_of(parameter)
        found.is_of_sharded_layer = found.needs_reduction = True
    if is_due and records.read(parameter).reduction is None:
        awaited.add(id(parameter))  # paddle.grad will call no hook


def require_reduced(parameters: list[Tensor]) -> None:
    if awaited.isdisjoint(map(id, parameters)):
        return
    for each in (p for p in parameters if id(p) in awaited and not p.stop_gradient):
        gradient = gradient_of(each)
        if gradient is not None and ops.squared_l2_norm([gradient]).item() != 0:
            raise RuntimeError(
                f"The gradient of parameter '{spec_of(each).name}' has not been through "
                "sync_gradients, and needs more than the mean that DataParallel and fleet take. "
                "Step with DistributedOptimizer, or call paddle_moe.sync_gradients first. If you "
                "have reduced it yourself, give the optimizer our clip with verify=False."
            )


def note_step() -> None:
    global steps, are_local
    steps, are_local = steps + 1, False


def _before_backward(reference: Callable[[], HookState | None], too_late: bool) -> None:
    if (found := reference()) is None:  # the graph has outlived the parameter
        return
    if found.reduction_state is not None:
        found.reduction_state[0].before_backward(found.reduction_state[1], too_late)
    if found.store is not None:
        found.store[0].before_backward(found.store[1], too_late)
    (awaited.add if found.needs_reduction else awaited.discard)(found.key)


def _after_backward(reference: Callable[[], HookState | None]) -> None:
    if (found := reference()) is not None and found.store is not None:
        found.store[0].after_backward(found.store[1])


def missing_gradient(parameter: Tensor) -> Tensor | None:
    found = hook_states.get(parameter)
    return found.store[0].missing_gradient(found.store[1]) if found and found.store else None


def _after_setting(parameter: Tensor) -> None:
    if (found := hook_states.get(parameter)) is not None:
        for follower, number in filter(None, (found.reduction_state, found.store)):
            follower.after_setting(number)
        if not found.needs_reduction:
            awaited.discard(found.key)
