"""Gradients that travel in buckets: packed into a flat buffer, reduced, and unpacked."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe.comm import collectives
from paddle_moe.reduce.plan import Batch, Member

ELEMENTS = 1 << 24

_scratch: dict[str, Tensor] = {}


def scratch(size: int, dtype: str, device: int) -> Tensor:
    """Until the next call. The host keeps it, as new memory costs more to touch than to fill."""
    if device != _paddle.HOST or size > ELEMENTS:
        return _paddle.uninitialised(size, dtype, device)
    if dtype not in _scratch or _scratch[dtype].shape[0] < size:
        _scratch[dtype] = _paddle.uninitialised(size, dtype, device)
    return _paddle.flat_view(_scratch[dtype], range(size))


class Span(NamedTuple):
    """In the order that the extension reads."""

    position: int
    begin: int
    size: int
    offset: int  # in the bucket


def spans_within(spans: list[Span], part: range, offset: int = 0) -> list[Span]:
    """What lies in a part of a bucket, with offsets as if that part began at `offset`."""
    ends = ((s, max(s.offset, part.start), min(s.offset + s.size, part.stop)) for s in spans)
    return [
        Span(span.position, span.begin + low - span.offset, high - low, low - part.start + offset)
        for span, low, high in ends
        if low < high
    ]


class Bucket:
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
        gradient = _paddle.gradient_of(self._parameters[position])
        if gradient is None or gradient.ndim == 0 or _paddle.dtype_name(gradient) != self.wire:
            return None
        return _paddle.flat_view(gradient, range(begin, begin + size))

    def packed(self, device: int) -> Tensor:
        """In `scratch`."""
        flat = scratch(self.size, self.wire, device)
        if self._has_gaps:
            ops.transfer(None, flat)
        self.route.pack(flat)
        return flat


def buckets_of(batch: Batch, parameters: ops.ParameterList) -> list[Bucket]:
    """A large parameter has buckets of its own. Small ones fill theirs, and may reach over two."""
    shared = [each for each in batch.members if each.size < ELEMENTS // 8]
    own = [each for each in batch.members if each.size >= ELEMENTS // 8]
    streams = [([m for m in shared if m.wire == wire], ELEMENTS) for wire in ("float32", "float64")]
    streams += [([each], 4 * ELEMENTS) for each in own]
    return [bucket for each in streams for bucket in _fill(*each, parameters)]


def _fill(members: list[Member], capacity: int, parameters: ops.ParameterList) -> Iterator[Bucket]:
    ends = list(accumulate(each.size for each in members))
    placed = zip(members, ends, strict=True)
    spans = [
        Span(m.position, 0, m.size, end - m.size) for m, end in placed if m.position is not None
    ]
    for start in range(0, ends[-1] if ends else 0, capacity):
        part = range(start, min(start + capacity, ends[-1]))
        yield Bucket(parameters, spans_within(spans, part), len(part), members[0].wire)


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
