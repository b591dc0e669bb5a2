"""Divides gradients into flat buckets, reduces those, and partitions them for ZeRO.

A bucket has up to 16 M elements, or 64 M without overlap. Ranks agree on the buckets once, and
again when a parameter, one of its attributes or its dtype changes. A steady step then makes the
buckets' collectives, the clip's all-reduce, and the handshake between the hosts.

Among n replicas, a ring all-reduce in fp32 sends 8 (n - 1) / n bytes for each parameter. ZeRO's
reduce-scatter, with its all-gather of bf16 weights, sends (4 + 2) (n - 1) / n.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple
from zlib import crc32

from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.runtime import HOST
from paddle_moe._paddle.tensors import HALF_TYPES, device_of, dtype_name, flat_view, uninitialised
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.grid import Grid
from paddle_moe.layout.spec import SUM_AXES
from paddle_moe.reduce import gradient_view
from paddle_moe.reduce.plan import ReducePlan

ELEMENTS = 1 << 24

_scratch: dict[str, Tensor] = {}


def scratch(size: int, dtype: str, device: int) -> Tensor:
    """Returns a buffer that is valid until the next call. New host memory is slow to touch."""
    if device != HOST or size > ELEMENTS:
        return uninitialised(size, dtype, device)
    if dtype not in _scratch or _scratch[dtype].shape[0] < size:
        _scratch[dtype] = uninitialised(size, dtype, device)
    return flat_view(_scratch[dtype], range(size))


class Span(NamedTuple):
    """Says where a gradient lies in a bucket, in the order that the extension reads."""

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


_ALIGNMENT = 64  # elements, so that every kernel takes its fast way


class _Kind(NamedTuple):
    """Holds what the gradients of one bucket have in common."""

    axis: str
    is_tp_replica: bool  # averaged over tensor-parallel ranks after the sum
    stages: int  # that it is tied across
    weight_dtype: str
    dtype: str


class _Ranks(NamedTuple):
    """Holds the process groups that reduce and partition a bucket."""

    sum: Group
    zero: Group  # partitions the bucket
    same_partition: Group | None  # None if every rank needs the whole sum
    multiple: int  # of all numbers of partitions that a replica is divided into


class FlatBucket:
    """Holds gradients in one buffer. Backward adds into it, and we write nothing until the step."""

    def __init__(self, plan: ReducePlan, kind: _Kind, spans: list[Span], ranks: _Ranks) -> None:
        self.kind, self.spans, self._ranks, self._dp = kind, spans, ranks, plan.layout.dp
        self.device = device_of(plan.parameters[spans[0].position])
        self.zero_group = zero = ranks.zero
        # What comes after the sum works on whole gradients.
        self._same_partition = (
            None if kind.is_tp_replica or kind.stages > 1 else ranks.same_partition
        )
        self._scatter_group = ranks.sum if self._same_partition is None else zero
        size = round_up(spans[-1].offset + spans[-1].size, _ALIGNMENT * ranks.multiple)
        self._part = size // zero.nranks
        self.own = range(zero.rank * self._part, (zero.rank + 1) * self._part)
        padded = round_up(size, self._scatter_group.nranks)
        self.tensor = uninitialised(padded, kind.dtype, self.device)
        self.route = ops.Route(plan.parameters, ops.Part.GRADIENT, spans)
        self.early_sum: Tensor | None = None  # this rank's part of it, with overlap
        self._wire = "float64" if kind.dtype == "float64" else "float32"
        self._windows = [] if zero.nranks == 1 else self._plan_gather(plan.parameters)
        ops.copy_scale_add(None, self.tensor)

    @property
    def is_scattered(self) -> bool:
        """Whether the sum ends up only in this rank's own partition."""
        return self._same_partition is not None and self.zero_group.nranks > 1

    def own_elements(self) -> dict[int, Span]:
        """What this rank steps of each parameter, by position. It may be nothing."""
        nothing = {span.position: Span(span.position, 0, 0, 0) for span in self.spans}
        within = spans_within(self.spans, self.own, self.own.start)
        return nothing | {span.position: span for span in within}

    def reduce(self) -> None:
        """Reduces in place. bf16 and fp16 are summed in float32, in pieces to save memory."""
        if self._ranks.sum.nranks == self._dp == 1:
            return
        is_chunked = self._same_partition is None and self.kind.dtype != self._wire
        size, factor = self.tensor.shape[0], 1 / self._dp
        for start in range(0, size, step := ELEMENTS if is_chunked else size):
            piece = flat_view(self.tensor, range(start, min(start + step, size)))
            flat = piece if self._ranks.sum.nranks == 1 else self._on_the_wire(piece)
            if self._same_partition is not None:
                flat = collectives.reduce_scatter(flat, self.zero_group, factor)
                piece, factor = flat_view(self.tensor, self.own), 1
            total = collectives.all_reduce(flat, self._same_partition or self._ranks.sum)
            ops.copy_scale_add(total, piece, factor)

    def start(self) -> None:
        """Starts the reduction during backward, into `early_sum`."""
        if (group := self._scatter_group).nranks == 1:
            return
        if self.early_sum is None:
            size = self.tensor.shape[0] // group.nranks
            self.early_sum = uninitialised(size, self._wire, self.device)
        flat = self._on_the_wire(self.tensor)
        _start(self.early_sum, flat, group, self._same_partition, 1 / self._dp)

    def blank_start(self) -> Callable[[], None]:
        """Returns a function that makes the collectives of `start` on zeros, without the bucket."""
        size, wire, device = self.tensor.shape[0], self._wire, self.device
        group, same_partition = self._scatter_group, self._same_partition

        def start() -> None:
            if group.nranks > 1:
                ops.copy_scale_add(None, flat := uninitialised(size, wire, device))
                _start(
                    uninitialised(size // group.nranks, wire, device), flat, group, same_partition
                )

        return start

    def finish(self) -> None:
        """Completes what `start` began. The bucket must not have changed since."""
        if (group := self._scatter_group).nranks == 1:
            return self.reduce()
        ops.copy_scale_add(
            self.early_sum, collectives.part_of(self.tensor, group.rank, group.nranks)
        )
        if self._same_partition is None:
            ops.copy_scale_add(collectives.fill_in_parts(self.tensor, group), self.tensor)
        return None

    def gather_weights(self) -> None:
        """All-gathers the ZeRO partitions of the weights, through a small buffer."""
        for size, own, others in self._windows:
            flat = scratch(size, self.kind.weight_dtype, self.device)
            own.pack(flat)
            others.unpack(collectives.fill_in_parts(flat, self.zero_group), 1, b"")

    def _on_the_wire(self, piece: Tensor) -> Tensor:
        if self.kind.dtype == self._wire:
            return piece
        ops.copy_scale_add(piece, wide := uninitialised(piece.shape[0], self._wire, self.device))
        return wide

    def _plan_gather(self, parameters: ops.ParameterList) -> list[tuple[int, ops.Route, ops.Route]]:
        group, windows = self.zero_group, []
        size = ELEMENTS // 8 if self.device == HOST else ELEMENTS * 2
        most = round_up(size // group.nranks + 1, _ALIGNMENT)
        for start in range(0, self._part, most):
            width = min(most, self._part - start)
            firsts = enumerate(range(start, self._part * group.nranks, self._part))
            by_rank = [spans_within(self.spans, range(a, a + width), r * width) for r, a in firsts]
            own, others = by_rank.pop(group.rank), [span for each in by_rank for span in each]
            routes = [ops.Route(parameters, ops.Part.WEIGHT, each) for each in (own, others)]
            windows.append((width * group.nranks, routes[0], routes[1]))
        return windows


def _start(
    into: Tensor, flat: Tensor, group: Group, same_partition: Group | None, factor: float = 1
) -> None:
    collectives.reduce_scatter_into(into, flat, group, factor)
    if same_partition is not None:
        ops.copy_scale_add(collectives.all_reduce(into, same_partition), into)


def is_widened(parameter: Tensor, widen: bool) -> bool:
    """Whether its gradient is to be `main_grad`."""
    return gradient_view.has_users_main_grad(parameter) or (widen and parameter.dtype in HALF_TYPES)


def make_buckets(plan: ReducePlan, grid: Grid, widen: bool, purpose: str) -> list[FlatBucket]:
    """Makes the buckets, last parameters first as in backward. Every rank must call it."""
    made, tp_replicas = [], {position for batch in plan.tp_replicas for position in batch.positions}
    most = ELEMENTS if purpose else ELEMENTS * 4  # small ones only help to overlap
    for axis in SUM_AXES:
        ranks = _ranks_of(plan, grid, axis, purpose)
        by_kind: dict[_Kind, list[list[Span]]] = defaultdict(list)
        for position, size, _ in reversed(plan.sums[axis].members):
            if position is None or size == 0:
                continue
            dtype = dtype_name(parameter := plan.parameters[position])
            is_wider = is_widened(parameter, widen) and parameter.dtype in HALF_TYPES
            notes = position in tp_replicas, plan.stages.get(position, 1)
            lists = by_kind[_Kind(axis, *notes, dtype, "float32" if is_wider else dtype)]
            offset = round_up(lists[-1][-1].offset + lists[-1][-1].size, _ALIGNMENT) if lists else 0
            if not lists or offset >= most:
                lists.append([])
            lists[-1].append(Span(position, 0, size, offset if lists[-1] else 0))
        _require_alike(by_kind, plan, axis)
        made += [FlatBucket(plan, kind, s, ranks) for kind, lists in by_kind.items() for s in lists]
    return made


def _ranks_of(plan: ReducePlan, grid: Grid, axis: str, purpose: str) -> _Ranks:
    expert = axis.startswith("expert")
    zero_parts = grid.zero_parts(expert)
    is_partitioned = max(map(len, zero_parts)) > 1 and axis in ("dp", "expert_dp")
    same_partition = grid.same_partition_parts(expert) if is_partitioned else None
    return _Ranks(
        process_groups.split(grid.parts(axis), purpose) if purpose else plan.sums[axis].group,
        process_groups.split(zero_parts, purpose),
        same_partition and process_groups.split(same_partition, purpose),
        math.lcm(*map(len, zero_parts)),
    )


def _require_alike(by_kind: dict[_Kind, list[list[Span]]], plan: ReducePlan, axis: str) -> None:
    own = [(kind, [span[1:] for each in lists for span in each]) for kind, lists in by_kind.items()]
    found = collectives.all_gather_distinct(crc32(repr(own).encode()), plan.sums[axis].group)
    with collectives.failing_together(plan.layout.world):
        if len(found) > 1:
            raise ValueError(
                f"Ranks {found[0][0][0]} and {found[1][0][0]} hold replicas of the same "
                "parameters, but with other dtypes, attributes or main_grad. Give them the same, "
                "and one grad_dtype."
            )
