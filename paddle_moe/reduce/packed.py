"""Gradients that lie anywhere, and are packed into a bucket to be summed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.amp import widen_gradients, with_master_grad
from paddle_moe._paddle.runtime import current_device
from paddle_moe._paddle.tensors import (
    HALF_TYPES,
    contiguous,
    copy_into,
    device_of,
    dtype_name,
    flat_view,
    gradient_of,
    is_float,
    is_freed,
    on_device,
    replace_gradient,
    set_gradient,
    zeros,
)
from paddle_moe.comm import collectives
from paddle_moe.layout.names import name_of
from paddle_moe.reduce import buckets
from paddle_moe.reduce.buckets import Span, scratch, spans_within
from paddle_moe.reduce.ledger import Ledger
from paddle_moe.reduce.plan import Batch, Mask, Member, Plan

_NEEDS_A_COPY = 2  # of `gradient_states`: strided, on another device, or not dense


class PackedBucket:
    def __init__(
        self, parameters: ops.ParameterList, spans: list[Span], size: int, wire: str
    ) -> None:
        self.spans, self.size, self.wire, self._parameters = spans, size, wire, parameters
        self.route = ops.Route(parameters, ops.Part.GRADIENT, spans)
        self._has_gaps = sum(span.size for span in spans) < size  # for other stages' tied weights

    def in_place(self) -> Tensor | None:
        """The gradient's own memory, if that is all there is to send."""
        if len(self.spans) != 1 or self._has_gaps:
            return None
        position, begin, size, _ = self.spans[0]
        gradient = gradient_of(self._parameters[position])
        if gradient is None or gradient.ndim == 0 or dtype_name(gradient) != self.wire:
            return None
        return flat_view(gradient, range(begin, begin + size))

    def packed(self, device: int) -> Tensor:
        """The bucket's gradients, packed into `scratch`."""
        flat = scratch(self.size, self.wire, device)
        if self._has_gaps:
            ops.transfer(None, flat)
        self.route.pack(flat)
        return flat


def buckets_of(batch: Batch, parameters: ops.ParameterList) -> list[PackedBucket]:
    """A large parameter has buckets of its own. Small ones fill theirs, and may reach over two."""
    shared = [each for each in batch.members if each.size < buckets.ELEMENTS // 8]
    own = [each for each in batch.members if each.size >= buckets.ELEMENTS // 8]
    streams = [
        ([m for m in shared if m.wire == wire], buckets.ELEMENTS) for wire in ("float32", "float64")
    ]
    streams += [([each], 4 * buckets.ELEMENTS) for each in own]
    return [bucket for each in streams for bucket in _fill(*each, parameters)]


def _fill(
    members: list[Member], capacity: int, parameters: ops.ParameterList
) -> Iterator[PackedBucket]:
    ends = list(accumulate(each.size for each in members))
    placed = zip(members, ends, strict=True)
    spans = [
        Span(m.position, 0, m.size, end - m.size) for m, end in placed if m.position is not None
    ]
    for start in range(0, ends[-1] if ends else 0, capacity):
        part = range(start, min(start + capacity, ends[-1]))
        yield PackedBucket(parameters, spans_within(spans, part), len(part), members[0].wire)


class Sum:
    """Makes each gradient of a batch its sum over the group, times a factor."""

    def __init__(self, batch: Batch, parameters: ops.ParameterList, factor: float) -> None:
        self._group, self._factor = batch.group, factor
        self._buckets = (
            buckets_of(batch, parameters) if (batch.group.nranks, factor) != (1, 1) else []
        )

    def run(self, device: int) -> None:
        for bucket in self._buckets:
            if self._group.nranks == 1:
                bucket.route.scale(self._factor, device)
            else:
                own = bucket.in_place()
                flat = bucket.packed(device) if own is None else own
                bucket.route.unpack(collectives.all_reduce(flat, self._group), self._factor, b"")


class Packed:
    """The storage of `sync_gradients`: it leaves each gradient where it is."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.ledger = plan, Ledger(plan, {}, is_for_steps=False)
        self._sums = [Sum(b, plan.parameters, 1 / plan.layout.dp) for b in plan.sums.values()]
        own = plan.members()
        gradients = (g for g in map(gradient_of, own) if g is not None and g.is_dense())
        first = next(gradients, own[0] if own else None)
        self.device = current_device() if first is None else device_of(first)

    def look(self) -> tuple[Mask, int]:
        self.ledger.require_clear()
        self._states = np.frombuffer(self._plan.parameters.gradient_states(self.device), np.uint8)
        self._unusual = self._plan.members(self._states == _NEEDS_A_COPY)
        for each in self._unusual:
            require_reducible(each)
        return self._states > 0, 0

    def fill(self, has_gradient: Mask) -> None:
        """Gives zeros of the other ranks' type, or the sum would be rounded on this one alone."""
        parameters = self._plan.members(has_gradient & (self._states == 0))
        for each in parameters:
            is_widened = hasattr(each, "main_grad") and each.dtype in HALF_TYPES
            dtype = paddle.float32 if is_widened else each.dtype
            set_gradient(each, zeros(each.shape, dtype, self.device))
        if parameters and (decorated := set(map(id, with_master_grad()))):
            widen_gradients([each for each in parameters if id(each) in decorated])

    @contextmanager
    def summed(self, flags: int) -> Iterator[None]:
        originals = list(map(gradient_of, self._unusual))
        for parameter, original in zip(self._unusual, originals, strict=True):
            usual = on_device(contiguous(original), self.device)
            replace_gradient(parameter, usual)
        try:
            for each in self._sums:
                each.run(self.device)
            yield
        finally:
            for parameter, original in zip(self._unusual, originals, strict=True):
                copy_into(original, gradient_of(parameter))
                replace_gradient(parameter, original)
            self._unusual = []


def require_reducible(parameter: Tensor) -> None:
    if (gradient := gradient_of(parameter)) is None:
        return
    if not gradient.is_dense():
        raise TypeError(
            f"The gradient of parameter '{name_of(parameter)}' is sparse or a DistTensor, which "
            "sync_gradients cannot reduce. Use sparse=False, and leave DistTensors to Paddle."
        )
    is_usable = is_float(gradient) and not is_freed(gradient)
    if not is_usable or gradient.size != math.prod(parameter.shape):
        raise TypeError(
            f"The gradient of parameter '{name_of(parameter)}' must have as many elements as that, "
            "of a floating-point type. Set another, or None."
        )
