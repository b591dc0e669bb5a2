"""Reduces gradients that lie in separate tensors, by packing them into temporary buckets."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.runtime import current_device, widen_gradients, with_master_grad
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
    uninitialised,
    zeros,
)
from paddle_moe.comm import collectives
from paddle_moe.comm.deferred_read import DeferredReads
from paddle_moe.layout import replica_check
from paddle_moe.layout.spec import name_of
from paddle_moe.reduce import buckets
from paddle_moe.reduce.buckets import Span, scratch, spans_within
from paddle_moe.reduce.plan import Mask, Member, ReduceGroup, ReducePlan
from paddle_moe.reduce.reduction_state import ReductionState

_NEEDS_A_COPY = 2  # of `gradient_states`: strided, on another device, or not dense


class PackedBucket:
    """Packs some gradients into one flat message, and unpacks the result."""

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
            ops.copy_scale_add(None, flat)
        self.route.pack(flat)
        return flat


def buckets_of(reduced: ReduceGroup, parameters: ops.ParameterList) -> list[PackedBucket]:
    """A large parameter has buckets of its own. Small ones fill theirs, and may reach over two."""
    shared = [each for each in reduced.members if each.size < buckets.ELEMENTS // 8]
    own = [each for each in reduced.members if each.size >= buckets.ELEMENTS // 8]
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


class GradAllReduce:
    """Makes each gradient of a ReduceGroup its sum over the ranks, times a factor."""

    def __init__(self, reduced: ReduceGroup, parameters: ops.ParameterList, factor: float) -> None:
        self._group, self._factor = reduced.group, factor
        self._buckets = (
            buckets_of(reduced, parameters) if (reduced.group.nranks, factor) != (1, 1) else []
        )

    def run(self, device: int) -> None:
        for bucket in self._buckets:
            if self._group.nranks == 1:
                bucket.route.scale(self._factor, device)
            else:
                own = bucket.in_place()
                flat = bucket.packed(device) if own is None else own
                bucket.route.unpack(collectives.all_reduce(flat, self._group), self._factor, b"")


class UnbufferedGrads:
    """Leaves each gradient in its own tensor, as the `Storage` of `sync_gradients`."""

    def __init__(self, plan: ReducePlan) -> None:
        self._plan, self.reduction_state = plan, ReductionState(plan, {}, is_for_steps=False)
        self._sums = [
            GradAllReduce(b, plan.parameters, 1 / plan.layout.dp) for b in plan.sums.values()
        ]
        own = plan.members()
        gradients = (g for g in map(gradient_of, own) if g is not None and g.is_dense())
        first = next(gradients, own[0] if own else None)
        self.device = current_device() if first is None else device_of(first)

    def find_gradients(self) -> tuple[Mask, int]:
        self.reduction_state.require_unambiguous()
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


class TpReplicaAverage:
    """Compares and averages one bucket's gradients over the tensor-parallel ranks."""

    def __init__(self, bucket: PackedBucket, reduced: ReduceGroup, plan: ReducePlan) -> None:
        self._bucket, self._group = bucket, reduced.group
        self._names = [plan.specs[span.position].name for span in bucket.spans]
        own = (plan.parameters[span.position] for span in bucket.spans)
        self._tolerances = np.array(list(map(replica_check.tolerance_for, own)))
        self._noise = np.array([replica_check.NOISE[each] for each in self._tolerances])
        self._waiting: DeferredReads[list[ops.Download]] = DeferredReads()

    def run(self, device: int, at_once: bool) -> ValueError | None:
        """Returns the error of a gradient that differs. On a GPU it may be an earlier step's."""
        route = self._bucket.route
        route.pack(own := uninitialised(self._bucket.size, self._bucket.wire, device))
        mean = collectives.all_reduce(self._bucket.packed(device), self._group)
        ops.copy_scale_add(mean, mean, 1 / self._group.nranks)
        squares = [route.squares(own), route.squares(mean)]
        ops.copy_scale_add(mean, own, -1, adds=True)
        downloads = list(map(ops.Download, [*squares, route.squares(own)]))
        differs = np.zeros(len(self._names), bool)
        for due in self._waiting.put(downloads, device, at_once):
            differs |= self._differing(*(np.array(each.values()) for each in due))
        route.unpack(mean, 1, differs.tobytes())
        if not differs.any():
            return None
        return ValueError(
            f"The gradient of parameter '{self._names[differs.argmax()]}' differs between the "
            f"tensor-parallel ranks {self._group.ranks}, which should hold replicas of it. "
            + replica_check.REMEDY
        )

    def _differing(self, own: np.ndarray, mean: np.ndarray, distance: np.ndarray) -> np.ndarray:
        """Which replicas differ, by sums of squares. `distance` shows others of equal size."""
        sizes = np.maximum(own, mean)
        noise = self._noise * sizes[np.isfinite(sizes)].sum()
        with np.errstate(invalid="ignore"):  # what is not finite is left to the clip
            gaps = np.maximum(2 * abs(own - mean), distance)
            return gaps > np.maximum(self._tolerances * sizes, noise)
