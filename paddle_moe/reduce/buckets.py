"""The size of a bucket, and where each gradient lies in one."""

from typing import NamedTuple

from paddle import Tensor

from paddle_moe._paddle.runtime import HOST
from paddle_moe._paddle.tensors import flat_view, uninitialised

ELEMENTS = 1 << 24

_scratch: dict[str, Tensor] = {}


def scratch(size: int, dtype: str, device: int) -> Tensor:
    """A buffer, until the next call. The host keeps it, as new memory is slow to touch."""
    if device != HOST or size > ELEMENTS:
        return uninitialised(size, dtype, device)
    if dtype not in _scratch or _scratch[dtype].shape[0] < size:
        _scratch[dtype] = uninitialised(size, dtype, device)
    return flat_view(_scratch[dtype], range(size))


class Span(NamedTuple):
    """A gradient's place in a bucket, in the order that the extension reads."""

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


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
