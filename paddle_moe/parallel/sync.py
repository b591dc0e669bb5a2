"""Turns each rank's gradients into those of the mean loss over the global batch."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary
from zlib import crc32

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _paddle, _warnings, ops
from paddle_moe.parallel import agreement, buckets, collectives, first_sync, marks, reductions
from paddle_moe.parallel.collectives import Group
from paddle_moe.parallel.layout import Layout, require_layout, require_same_cut
from paddle_moe.parallel.parameters import name_of, named
from paddle_moe.parallel.ties import find_ties

_BUCKET_ELEMENTS = 1 << 23
_warned_of: WeakKeyDictionary[Layout, set[str]] = WeakKeyDictionary()


class _Batch(NamedTuple):
    """Parameters that the ranks of a group reduce together, as each of them describes its own."""

    parameters: list[Tensor]
    group: Group
    descriptions: list[dict[str, Any]]

    def in_buckets(self) -> Iterable[tuple[str, list[Tensor]]]:
        on_ranks = zip(*(each["dtypes"] for each in self.descriptions), strict=True)
        typed = zip(self.parameters, map(max, on_ranks), strict=True)
        return buckets.in_buckets(typed, _BUCKET_ELEMENTS)

    def mismatch(self) -> str:
        first = self.descriptions[0]
        for rank, other in zip(self.group.ranks, self.descriptions, strict=True):
            if other["shapes"] != first["shapes"]:
                return (
                    f"Ranks {self.group.ranks[0]} and {rank} should hold copies of the same "
                    f"parameters, but list {len(first['dtypes'])} and {len(other['dtypes'])} of "
                    "them, or of different shapes. Pass the same ones in the same order, and check "
                    "the marks with describe()."
                )
        return ""


@paddle.no_grad()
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
    with collectives.failing_together(layout.world):
        marked = [(p, marks.read(p)) for _, p in named(parameters) if not p.stop_gradient]
        for parameter, mark in marked:
            _check_gradient(parameter, layout)
            require_same_cut(name_of(parameter), mark, layout._grid, "sync_gradients")
    if layout.world_size == 1:
        return
    trainable = [parameter for parameter, _ in marked]

    # All that can be refused is settled before the first gradient changes.
    ties = find_ties(trainable, layout)
    sums = [
        _batch([p for p, mark in marked if reductions.axis_to_sum(mark) == axis], layout, axis)
        for axis in reductions.AXES_TO_SUM
    ]
    unsplit = [(p, mark) for p, mark in marked if not mark.split and not mark.sequence_parallel]
    copies = [
        (_batch([p for p, mark in unsplit if mark.expert == expert], layout, axis), group)
        for expert, axis, group in [
            (False, "stage", layout.tp_group),
            (True, "expert_copies", layout.expert_tp_group),
        ]
        if group.nranks > 1
    ]
    with collectives.failing_together(layout.world):
        if mismatch := max(batch.mismatch() for batch in sums):
            raise ValueError(mismatch)

    doubts = [] if layout in _warned_of else first_sync.doubts(marked, ties, layout)
    doubts += reductions.before_sync(trainable)[:1]
    for batch in sums:
        _sum(batch, layout.dp)
    for batch, group in copies:
        doubts += _average_copies(batch, group)
    for tie in ties:
        _sum_over_stages(tie.parameter, tie.shape, layout.pp_group)
    stages = {id(tie.parameter): len(tie.stages) for tie in ties}
    for batch in sums:
        for parameter in batch.parameters:
            holders = batch.group.nranks * stages.get(id(parameter), 1)
            reductions.after_sync(parameter, batch.group.ranks, share=layout.dp / holders)

    # Last, so that a warning that is an error leaves no rank waiting.
    warned = _warned_of.setdefault(layout, set())
    for doubt in doubts:
        if doubt not in warned:
            warned.add(doubt)
            _warnings.warn(doubt)


def _check_gradient(parameter: Tensor, layout: Layout) -> None:
    gradient = _paddle.gradient_of(parameter)
    if gradient is not None and layout.world_size > 1 and not gradient.is_dense():
        raise TypeError(
            f"The gradient of parameter '{name_of(parameter)}' is sparse or a DistTensor, which "
            "sync_gradients cannot reduce. Use sparse=False, and leave DistTensors to Paddle."
        )


def _dtype_of_gradient(parameter: Tensor | None) -> str:
    gradient = None if parameter is None else _paddle.gradient_of(parameter)
    return "" if gradient is None else _paddle.dtype_name(gradient)


def _batch(parameters: list[Tensor], layout: Layout, axis: str) -> _Batch:
    description = {
        "shapes": crc32(repr([parameter.shape for parameter in parameters]).encode()),
        "dtypes": [_dtype_of_gradient(parameter) for parameter in parameters],
    }
    group = layout._groups[axis]
    return _Batch(parameters, group, collectives.all_gather_json(description, group))


def _sum(batch: _Batch, divisor: int) -> None:
    if batch.group.nranks == 1 and divisor == 1:
        return
    for dtype, bucket in batch.in_buckets():
        flat = collectives.all_reduce(buckets.pack(bucket, dtype), batch.group) / divisor
        for parameter, piece in zip(bucket, buckets.unpack(flat, bucket), strict=True):
            buckets.store(parameter, piece, dtype)


def _average_copies(batch: _Batch, group: Group) -> list[str]:
    """Keeps rounding from driving tensor-parallel copies apart. Returns what is to be warned of.

    Gradients that differ by more than rounding are no copies, and a mean would hide that.
    """
    if mismatch := batch.mismatch():
        return [mismatch]
    differing = []
    for dtype, bucket in batch.in_buckets():
        flat = buckets.pack(bucket, dtype)
        own = ops.squared_l2_norm(buckets.unpack(flat, bucket), per_tensor=True)
        squares = paddle.stack(collectives.all_gather(own, group)).numpy()
        means = buckets.unpack(collectives.all_reduce(flat, group) / group.nranks, bucket)
        squares_of_means = ops.squared_l2_norm(means, per_tensor=True).numpy()
        with np.errstate(invalid="ignore"):  # what is not finite is left to the clip
            # The second is the variance, which also shows different values of equal size.
            gaps = np.maximum(np.ptp(squares, axis=0), squares.mean(0) - squares_of_means)
        sizes = squares.max(0)
        noise = agreement.NOISE * sizes[np.isfinite(sizes)].sum()
        for parameter, mean, gap, size in zip(bucket, means, gaps, sizes, strict=True):
            mark, tolerance = marks.read(parameter), agreement.tolerance_for(parameter)
            differs = gap > max(tolerance * size, noise)
            if differs:
                differing.append(parameter)
            if not differs or (not mark.expert and (mark.gate or mark.norm)):
                buckets.store(parameter, mean, dtype)
    return [
        f"The gradient of parameter '{name_of(parameter)}' differs between the tensor-parallel "
        f"ranks {group.ranks}, which should hold copies of it. {agreement.REMEDY}"
        for parameter in differing[:1]
    ]


def _sum_over_stages(parameter: Tensor | None, shape: list[int], group: Group) -> None:
    if dtype := max(collectives.all_gather_json(_dtype_of_gradient(parameter), group)):
        total = collectives.all_reduce(
            buckets.flat_gradient(parameter, shape, dtype).clone(), group
        )
        if parameter is not None:
            buckets.store(parameter, total, dtype)
