"""Flat buffers that gradients live in, and ZeRO's slices of them."""

import math
from collections import defaultdict
from typing import NamedTuple
from zlib import crc32

from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.reduce import buckets, views
from paddle_moe.reduce.buckets import Span
from paddle_moe.reduce.plan import AXES_TO_SUM, Plan

_ALIGNMENT = 64  # elements, so that every kernel takes its fast way


class _Kind(NamedTuple):
    """What the gradients of a bucket have in common."""

    axis: str
    is_copy: bool  # averaged over tensor-parallel ranks after the sum
    stages: int  # that it is tied across
    weight_dtype: str
    dtype: str


class _Ranks(NamedTuple):
    sum: Group
    zero: Group  # slices the bucket
    same_slice: Group | None  # None if every rank needs the whole sum
    multiple: int  # of all numbers of slices that a replica is cut into


class FlatBucket:
    def __init__(self, plan: Plan, kind: _Kind, spans: list[Span], ranks: _Ranks) -> None:
        self.kind, self.spans, self._ranks, self._dp = kind, spans, ranks, plan.layout.dp
        self.device = _paddle.device_of(plan.parameters[spans[0].position])
        size = _round_up(spans[-1].offset + spans[-1].size, _ALIGNMENT * ranks.multiple)
        self.tensor = _paddle.uninitialised(size, kind.dtype, self.device)
        self.route = ops.Route(plan.parameters, ops.Part.GRADIENT, spans)
        self.zero_group = zero = ranks.zero
        self._part = size // zero.nranks
        self.own = range(zero.rank * self._part, (zero.rank + 1) * self._part)
        # What comes after the sum works on whole gradients.
        self._same_slice = None if kind.is_copy or kind.stages > 1 else ranks.same_slice
        self._summed = range(size) if self._same_slice is None else self.own
        self._sum = _paddle.flat_view(self.tensor, self._summed)
        # Half types are summed in float32, in pieces, so that this takes little memory.
        is_cut = self._same_slice is None and self.tensor.dtype in _paddle.HALF_TYPES
        step = buckets.ELEMENTS if is_cut else size
        self._pieces = [
            _paddle.flat_view(self.tensor, range(a, min(a + step, size)))
            for a in range(0, size, step)
        ]
        self._windows = [] if zero.nranks == 1 else self._plan_gather(plan.parameters)
        self.clear()

    def clear(self) -> None:
        ops.transfer(None, self.tensor)
        self.share: float | None = None  # as in Plan.share, once it has been reduced

    def reduce(self) -> None:
        group = self._same_slice or self._ranks.sum
        for piece in self._pieces:
            flat = piece
            if self._ranks.sum.nranks > 1 and piece.dtype in _paddle.HALF_TYPES:
                flat = _paddle.uninitialised(piece.shape[0], "float32", self.device)
                ops.transfer(piece, flat)
            factor = 1 / self._dp
            if self._same_slice is not None:
                flat = collectives.reduce_scatter(flat, self.zero_group, factor)
                piece, factor = self._sum, 1
            ops.transfer(collectives.all_reduce(flat, group), piece, factor)
        self.share = self._dp / group.nranks

    @property
    def is_as_if_local(self) -> bool:
        """Whether reducing it again would give the same."""
        return self.share is None or (self.share == 1 and self._same_slice is None)

    def reopen(self) -> None:
        """Makes it a local gradient that would reduce to the same, so that more can be added."""
        if self.share is None:
            return
        ops.transfer(self._sum, self._sum, self.share)
        for rest in range(self._summed.start), range(self._summed.stop, self.tensor.shape[0]):
            if rest:
                ops.transfer(None, _paddle.flat_view(self.tensor, rest))
        self.share = None

    def gather_weights(self) -> None:
        """The weights stay where they are, so they pass through a small buffer."""
        for size, own, others in self._windows:
            flat = buckets.scratch(size, self.kind.weight_dtype, self.device)
            own.pack(flat)
            others.unpack(collectives.fill_in_parts(flat, self.zero_group), 1, b"")

    def _plan_gather(self, parameters: ops.ParameterList) -> list[tuple[int, ops.Route, ops.Route]]:
        group, windows = self.zero_group, []
        size = buckets.ELEMENTS // 8 if self.device == _paddle.HOST else buckets.ELEMENTS * 2
        most = _round_up(size // group.nranks + 1, _ALIGNMENT)
        for start in range(0, self._part, most):
            width = min(most, self._part - start)
            firsts = enumerate(range(start, self.tensor.shape[0], self._part))
            by_rank = [
                buckets.spans_within(self.spans, range(a, a + width), r * width) for r, a in firsts
            ]
            own, others = by_rank.pop(group.rank), [span for each in by_rank for span in each]
            routes = [ops.Route(parameters, ops.Part.WEIGHT, each) for each in (own, others)]
            windows.append((width * group.nranks, routes[0], routes[1]))
        return windows


def is_widened(parameter: Tensor, widen: bool) -> bool:
    """Whether its gradient is to be `main_grad`."""
    return views.has_users_main_grad(parameter) or (widen and parameter.dtype in _paddle.HALF_TYPES)


def make_buckets(plan: Plan, widen: bool, purpose: str) -> list[FlatBucket]:
    """Every rank must call it. The last parameters come first, as they do in backward."""
    made, copies = [], {position for batch in plan.copies for position in batch.positions}
    most = buckets.ELEMENTS if purpose else buckets.ELEMENTS * 4  # small ones only help to overlap
    for axis in AXES_TO_SUM:
        ranks = _ranks_of(plan, axis, purpose)
        by_kind: dict[_Kind, list[list[Span]]] = defaultdict(list)
        for position, size, _ in reversed(plan.sums[axis].members):
            if position is None or size == 0:
                continue
            dtype = _paddle.dtype_name(parameter := plan.parameters[position])
            is_wider = is_widened(parameter, widen) and parameter.dtype in _paddle.HALF_TYPES
            notes = position in copies, plan.stages.get(position, 1)
            lists = by_kind[_Kind(axis, *notes, dtype, "float32" if is_wider else dtype)]
            offset = (
                _round_up(lists[-1][-1].offset + lists[-1][-1].size, _ALIGNMENT) if lists else 0
            )
            if not lists or offset >= most:
                lists.append([])
            lists[-1].append(Span(position, 0, size, offset if lists[-1] else 0))
        _require_alike(by_kind, plan, axis)
        made += [FlatBucket(plan, kind, s, ranks) for kind, lists in by_kind.items() for s in lists]
    return made


def _ranks_of(plan: Plan, axis: str, purpose: str) -> _Ranks:
    grid, expert = plan.layout._grid, axis.startswith("expert")
    zero_parts = grid.zero_parts(expert)
    slices = max(map(len, zero_parts)) > 1 and axis in ("dp", "expert_dp")
    same_slice = grid.same_slice_parts(expert) if slices else None
    return _Ranks(
        process_groups.split(grid.parts(axis), purpose) if purpose else plan.sums[axis].group,
        process_groups.split(zero_parts, purpose),
        same_slice and process_groups.split(same_slice, purpose),
        math.lcm(*map(len, zero_parts)),
    )


def _require_alike(by_kind: dict[_Kind, list[list[Span]]], plan: Plan, axis: str) -> None:
    own = [(kind, [span[1:] for each in lists for span in each]) for kind, lists in by_kind.items()]
    found = collectives.all_gather_distinct(crc32(repr(own).encode()), plan.sums[axis].group)
    with collectives.failing_together(plan.layout.world):
        if len(found) > 1:
            raise ValueError(
                f"Ranks {found[0][0][0]} and {found[1][0][0]} hold copies of the same parameters, "
                "but with other dtypes, marks or main_grad. Give them the same, and one grad_dtype."
            )


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
