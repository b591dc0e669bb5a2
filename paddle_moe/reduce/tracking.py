"""Follows each parameter through backward, so that its gradient is reduced exactly once.

A plain mean does no harm when it is taken twice, and DataParallel or fleet can take it for us. Any
other reduction is awaited from backward on, and a step without it is refused.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from paddle import Tensor

from paddle_moe import ops
from paddle_moe._by_parameter import ByParameter
from paddle_moe._paddle.optimizers import (
    Optimizer,
    innermost,
    stepped_parameters,
)
from paddle_moe._paddle.patches import around_gradients, before_stock_updates, before_unscaling
from paddle_moe._paddle.tensors import after_accumulation, before_accumulation, gradient_of
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.partial_steps import has_our_clip
from paddle_moe.layout.spec import spec_of


class Follower(Protocol):
    """A ledger or a set of buckets, which knows a parameter by a number."""

    def before_backward(self, number: int, too_late: bool) -> None:
        """Hears of a new gradient: `too_late` if an earlier hook has added it to `main_grad`."""

    def after_setting(self, number: int) -> None:
        """The user has assigned to `grad`."""


class Home(Follower, Protocol):
    def after_backward(self, number: int) -> None: ...

    def missing_gradient(self, number: int) -> Tensor | None:
        """What to give for a `grad` that is None."""

    def give_way(self, for_good: bool) -> None:
        """Something else is about to reduce the parameter, or with `for_good` to house it."""


class Reduction(NamedTuple):
    layout: Layout
    ranks: list[int]  # that the gradient is summed over
    is_whole: bool  # or each rank has only its ZeRO slice of the sum


@dataclass(eq=False)
class Track:
    key: int
    ledger: tuple[Follower, int] | None = None
    home: tuple[Home, int] | None = None  # the buckets that its gradient lives in
    needs_reduction: bool = False  # other than a plain mean
    is_a_layers: bool = False
    hears_the_end: bool = False


reductions: ByParameter[Reduction] = ByParameter()  # the last one of each
tracks: ByParameter[Track] = ByParameter()
awaited: set[int] = set()  # the ids of those that may not be stepped as they are
steps = 0  # that any optimizer has taken


def track(parameter: Tensor) -> Track:
    """A hook cannot be taken off again, so each parameter gets one, which serves all followers."""
    if (found := tracks.get(parameter)) is None:
        found = tracks.put(parameter, Track(id(parameter)))
        weakref.finalize(parameter, awaited.discard, id(parameter))
        before_accumulation(parameter, partial(_before_backward, weakref.ref(found)))
        around_gradients(_missing_gradient, _after_setting)
        before_stock_updates(_before_stock_update)
        before_unscaling(_before_unscaling)
    return found


def house(parameter: Tensor, home: Home, number: int) -> None:
    found = track(parameter)
    found.home = home, number
    if not found.hears_the_end:
        found.hears_the_end = True
        after_accumulation(parameter, partial(_after_backward, weakref.ref(found)))


def home_of(parameter: object) -> Home | None:
    found = tracks.get(parameter)
    return found.home[0] if found and found.home else None


def make_way(parameters: Iterable[object], for_good: bool = False) -> None:
    bare = (each[-1] if isinstance(each, tuple) and each else each for each in parameters)
    for home in dict.fromkeys(filter(None, map(home_of, bare))):
        home.give_way(for_good)


def expect_reduction(parameter: Tensor, layout: Layout, *, is_due: bool) -> None:
    """Follows a parameter that only our reducer may know how to reduce, from now if `is_due`."""
    if (found := tracks.get(parameter)) is None or not found.is_a_layers:
        spec = spec_of(parameter)
        ranks = list(layout.grid.peers(spec.sum_axis, layout.rank))
        is_plain_mean = ranks == layout.dp_group.ranks and (len(ranks) == 1 or not spec.no_sync)
        if (is_plain_mean and not spec.is_tied) or parameter.stop_gradient:
            return
        found = track(parameter)
        found.is_a_layers = found.needs_reduction = True
    if is_due and reductions.get(parameter) is None:
        awaited.add(id(parameter))  # paddle.grad will call no hook


def require_reduced(parameters: Callable[[], list[Tensor]]) -> None:
    if not awaited or awaited.isdisjoint(map(id, listed := parameters())):
        return
    for each in (p for p in listed if id(p) in awaited and not p.stop_gradient):
        gradient = gradient_of(each)
        if gradient is not None and ops.squared_l2_norm([gradient]).item() != 0:
            raise RuntimeError(
                f"The gradient of parameter '{spec_of(each).name}' has not been through "
                "sync_gradients, and needs more than the mean that DataParallel and fleet take. "
                "Step with DistributedOptimizer, or call paddle_moe.sync_gradients first. If you "
                "have reduced it yourself, give the optimizer our clip with verify=False."
            )


def note_step() -> None:
    global steps
    steps += 1


def _before_stock_update(optimizer: Optimizer) -> None:
    """Refuses unreduced gradients, unless a clip of ours will, which tells the other ranks."""
    if awaited and not has_our_clip(optimizer):
        require_reduced(lambda: [each for each, _ in stepped_parameters(optimizer)])
    note_step()


def _before_unscaling(optimizer: Optimizer) -> None:
    """A stock optimizer's gradients must come out of `main_grad` now, or stay scaled."""
    if not hasattr(stock := innermost(optimizer), "rule_state"):
        for parameter, _ in stepped_parameters(stock):
            _missing_gradient(parameter)


def _before_backward(reference: Callable[[], Track | None], too_late: bool) -> None:
    if (found := reference()) is None:  # the graph has outlived the parameter
        return
    if found.ledger is not None:
        found.ledger[0].before_backward(found.ledger[1], too_late)
    if found.home is not None:
        found.home[0].before_backward(found.home[1], too_late)
    (awaited.add if found.needs_reduction else awaited.discard)(found.key)


def _after_backward(reference: Callable[[], Track | None]) -> None:
    if (found := reference()) is not None and found.home is not None:
        found.home[0].after_backward(found.home[1])


def _missing_gradient(parameter: Tensor) -> Tensor | None:
    found = tracks.get(parameter)
    return found.home[0].missing_gradient(found.home[1]) if found and found.home else None


def _after_setting(parameter: Tensor) -> None:
    if (found := tracks.get(parameter)) is not None:
        for follower, number in filter(None, (found.ledger, found.home)):
            follower.after_setting(number)
        if not found.needs_reduction:
            awaited.discard(found.key)
