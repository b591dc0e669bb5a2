"""Turns each rank's gradients into those of the mean loss over the global batch."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _paddle
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.layout.names import name_of
from paddle_moe.reduce import buckets, handshake
from paddle_moe.reduce.plan import Mask, Plan, as_list
from paddle_moe.reduce.reducer import Reducer

_NEEDS_A_COPY = 2  # of `gradient_states`: strided, on another device, or not dense


class _Sync(Reducer):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._sums = [
            buckets.Sum(b, plan.parameters, 1 / plan.layout.dp) for b in plan.sums.values()
        ]
        own = [plan.parameters[position] for position in plan.marks]
        gradients = (g for g in map(_paddle.gradient_of, own) if g is not None and g.is_dense())
        first = next(gradients, own[0] if own else None)
        self._device = _paddle.current_device() if first is None else _paddle.device_of(first)

    def look(self) -> bool:
        """At this rank's gradients. Returns whether they can be reduced."""
        parameters = self.plan.parameters
        self._states = np.frombuffer(parameters.gradient_states(self._device), np.uint8)
        is_unusual = (self._states == _NEEDS_A_COPY) & self.plan.is_member
        self._unusual = np.flatnonzero(is_unusual).tolist()
        return not any(_problem_with(parameters[position]) for position in self._unusual)

    def agree(self) -> Mask | None:
        answer = self.plan.agree(self._states > 0)
        return None if answer is None else answer[1]

    def run(self, has_gradient: Mask) -> None:
        self.before_sums()
        self._give_zeros(np.flatnonzero(has_gradient & (self._states == 0)).tolist())
        with self._usual_gradients():
            for each in self._sums:
                each.run(self._device)
            self.after_sums(self._device)
        self.ledger.close(has_gradient, self._device)
        self.warn()

    def _give_zeros(self, positions: list[int]) -> None:
        """In the type that the other ranks have, or the sum would be rounded on this one alone."""
        parameters = [self.plan.parameters[position] for position in positions]
        for each in parameters:
            is_widened = hasattr(each, "main_grad") and each.dtype in _paddle.HALF_TYPES
            zeros = paddle.zeros(each.shape, paddle.float32 if is_widened else each.dtype)
            _paddle.set_gradient(each, _paddle.on_device(zeros, self._device))
        if parameters and (decorated := set(map(id, _paddle.with_master_grad()))):
            _paddle.widen_gradients([each for each in parameters if id(each) in decorated])

    @contextmanager
    def _usual_gradients(self) -> Iterator[None]:
        parameters = [self.plan.parameters[position] for position in self._unusual]
        originals = list(map(_paddle.gradient_of, parameters))
        for parameter, original in zip(parameters, originals, strict=True):
            _paddle.replace_gradient(
                parameter, _paddle.on_device(_paddle.packed(original), self._device)
            )
        try:
            yield
        finally:
            for parameter, original in zip(parameters, originals, strict=True):
                _paddle.copy_into(original, _paddle.gradient_of(parameter))
                _paddle.replace_gradient(parameter, original)


# A job may reduce several models, or one in several calls.
_recent: deque[_Sync] = deque(maxlen=16)


@paddle.no_grad()
@_paddle.without_auto_cast()
def sync_gradients(parameters: Iterable[Tensor], layout: Layout) -> None:
    """Reduces the gradients in place. Call it on every rank, between backward and the step.

    Each rank's loss must be the mean over its own slice of the batch. Dense gradients are averaged
    over `dp`. Experts' are summed over their replicas and divided by `dp`. Over `tp`,
    `sequence_parallel` copies are summed, and other copies compared and averaged. Weights that are
    tied across pipeline stages are summed. A gradient that only some ranks have counts as zero on
    the others, which receive it; one that no rank has stays None. Calling it after each of several
    micro-batches gives what one call after the last does.
    """
    require_layout(layout)
    try:
        given, failure = as_list(parameters), None
    except Exception as error:  # in the user's generator
        given, failure = None, error
    sync = next(
        (s for s in _recent if s.plan.layout is layout and s.plan.changes(given) is not None), None
    )
    if layout.world_size == 1 and sync is not None:
        return
    if sync is not None and sync.look():
        has_gradient = sync.agree()
    else:
        has_gradient = None
        handshake.ask_for_a_new_plan()
    if sync is None or has_gradient is None:
        if sync is not None:
            _recent.remove(sync)
        sync, has_gradient = _plan_anew(given, layout, failure)
    if layout.world_size > 1:
        sync.run(has_gradient)


def _plan_anew(given: Any, layout: Layout, failure: Exception | None) -> tuple[_Sync, Any]:
    with collectives.failing_together(layout.world):
        if failure is not None:
            raise failure

    def check(parameter: Tensor) -> None:
        if layout.world_size > 1 and (problem := _problem_with(parameter)):
            raise TypeError(problem)

    sync = _Sync(Plan(given, layout, "sync_gradients", check))
    sync.look()
    _recent.appendleft(sync)
    return sync, sync.agree()


def _problem_with(parameter: Tensor) -> str:
    if (gradient := _paddle.gradient_of(parameter)) is None:
        return ""
    if not gradient.is_dense():
        return (
            f"The gradient of parameter '{name_of(parameter)}' is sparse or a DistTensor, which "
            "sync_gradients cannot reduce. Use sparse=False, and leave DistTensors to Paddle."
        )
    is_float = _paddle.dtype_name(gradient) in ("float16", "bfloat16", "float32", "float64")
    if is_float and not _paddle.is_freed(gradient) and gradient.size == math.prod(parameter.shape):
        return ""
    return (
        f"The gradient of parameter '{name_of(parameter)}' must have as many elements as that, of "
        "a floating-point type. Set another, or None."
    )
