"""Gradients that travel in buckets: packed into a flat buffer, reduced, and unpacked."""

from collections import defaultdict
from typing import NamedTuple

from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe.parallel import collectives
from paddle_moe.parallel.collectives import Group
from paddle_moe.parallel.plan import Batch

ELEMENTS = 1 << 23
_ELEMENTS_ON_GLOO = 1 << 21  # which stay in the cache from packing to unpacking


def capacity(group: Group) -> int:
    is_gloo = group.nranks > 1 and collectives.is_gloo(group)
    return min(ELEMENTS, _ELEMENTS_ON_GLOO) if is_gloo else ELEMENTS


_scratch: dict[str, Tensor] = {}


def scratch(size: int, dtype: str, device: int) -> Tensor:
    """Until the next call. The host keeps it, as new memory costs more to touch than to fill."""
    if device != _paddle.HOST:
        return _paddle.uninitialised(size, dtype, device)
    if dtype not in _scratch or _scratch[dtype].shape[0] < size:
        _scratch[dtype] = _paddle.uninitialised(size, dtype, device)
    return _paddle.flat_view(_scratch[dtype], range(size))


class Span(NamedTuple):
    """In the order that the extension reads."""

    slot: int
    begin: int
    size: int
    offset: int  # in the bucket


def spans_within(spans: list[Span], part: range, offset: int = 0) -> list[Span]:
    """What lies in a part of a bucket, with offsets as if that part began at `offset`."""
    ends = ((s, max(s.offset, part.start), min(s.offset + s.size, part.stop)) for s in spans)
    return [
        Span(span.slot, span.begin + low - span.offset, high - low, low - part.start + offset)
        for span, low, high in ends
        if low < high
    ]


class Bucket:
    def __init__(
        self, parameters: ops.ParameterList, spans: list[Span], size: int, wire: str
    ) -> None:
        self.spans, self.size, self.wire = spans, size, wire
        self.route = ops.Route(parameters, ops.Part.GRADIENT, spans)
        self._has_gaps = sum(span.size for span in spans) < size  # for other stages' tied weights

    def packed(self, device: int) -> Tensor:
        """In `scratch`."""
        flat = scratch(self.size, self.wire, device)
        if self._has_gaps:
            ops.transfer(None, flat)
        self.route.pack(flat)
        return flat


def buckets_of(batch: Batch, parameters: ops.ParameterList) -> list[Bucket]:
    """All but the last of each type are full, so a parameter may reach over several."""
    most = capacity(batch.group)
    filled: dict[str, int] = defaultdict(int)
    spans: dict[tuple[str, int], list[Span]] = defaultdict(list)
    for slot, size, wire in batch.members:
        begin = 0
        while begin < size:
            index, offset = divmod(filled[wire], most)
            count = min(size - begin, most - offset)
            spans[wire, index] += [] if slot is None else [Span(slot, begin, count, offset)]
            filled[wire] += count
            begin += count
    return [
        Bucket(parameters, own, min(most, filled[wire] - index * most), wire)
        for (wire, index), own in spans.items()
    ]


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
                total = collectives.all_reduce(bucket.packed(device), self._group)
                bucket.route.unpack(total, self._factor, b"")
