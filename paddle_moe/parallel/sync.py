"""Turns each rank's gradients into those of the mean loss over the global batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import prod
from typing import Any
from zlib import crc32

import paddle
from paddle import Tensor

from paddle_moe import _paddle
from paddle_moe.parallel import collectives, marks
from paddle_moe.parallel.collectives import Group
from paddle_moe.parallel.layout import Layout, require_layout
from paddle_moe.parallel.parameters import named
from paddle_moe.parallel.ties import find_ties

_BUCKET_ELEMENTS = 1 << 23


@paddle.no_grad()
def sync_gradients(parameters: Iterable[Tensor], layout: Layout) -> None:
    """Reduces the gradients in place. Call it on every rank, between backward and the step.

    Each rank's loss must be the mean over its own slice of the batch. Dense gradients are averaged
    over `dp`. Experts' are summed over their replicas and divided by `dp`. Over `tp`,
    `sequence_parallel` copies are summed, and gate and norm copies averaged. Weights that are tied
    across pipeline stages are summed. A gradient that only some ranks have counts as zero on the
    others, which receive it; one that no rank has stays None.
    """
    require_layout(layout)
    with collectives.failing_together(layout._world):
        trainable = [p for _, p in named(parameters) if not p.stop_gradient]
        for parameter in trainable:
            _check_gradient(parameter, layout)
    if layout.world_size == 1:
        return
    batches: dict[tuple[str, int], list[Tensor]] = {key: [] for key in _reductions(layout)}
    for parameter in trainable:
        batches[_reduction_of(marks.read(parameter), layout)].append(parameter)

    # All that can be refused is settled before the first gradient changes.
    ties = find_ties(trainable, layout)
    described = {
        key: collectives.all_gather_json(_describe(batch), layout._groups[key[0]])
        for key, batch in batches.items()
    }
    with collectives.failing_together(layout._world):
        for (axis, _), descriptions in described.items():
            _require_same_parameters(descriptions, layout._groups[axis])

    for (axis, divisor), batch in batches.items():
        found = zip(
            *(description["dtypes"] for description in described[axis, divisor]), strict=True
        )
        dtypes = [max(on_ranks) for on_ranks in found]
        _reduce(zip(batch, dtypes, strict=True), layout._groups[axis], divisor)
    for tie in ties:
        _sum_over_stages(tie.parameter, tie.shape, layout.pp_group)


def _reductions(layout: Layout) -> list[tuple[str, int]]:
    """Each as (axis to sum over, divisor), in the order that all ranks go through them."""
    dp = layout.dp
    every = [("dp", dp), ("stage", dp), ("stage", dp * layout.tp), ("expert_dp", dp)]
    return list(dict.fromkeys([*every, ("expert_copies", dp)]))


def _reduction_of(mark: marks.Marks, layout: Layout) -> tuple[str, int]:
    partial = mark.sequence_parallel and not mark.split
    if mark.expert:
        return "expert_copies" if partial else "expert_dp", layout.dp
    if partial:
        return "stage", layout.dp
    if (mark.gate or mark.norm) and not mark.split:
        return "stage", layout.dp * layout.tp
    return "dp", layout.dp


def _check_gradient(parameter: Tensor, layout: Layout) -> None:
    gradient = _paddle.gradient_of(parameter)
    if gradient is not None and layout.world_size > 1 and not gradient.is_dense():
        raise TypeError(
            f"The gradient of parameter '{parameter.name}' is sparse or a DistTensor, which "
            "sync_gradients cannot reduce. Use sparse=False, and leave DistTensors to Paddle."
        )


def _dtype_of_gradient(parameter: Tensor | None) -> str:
    gradient = None if parameter is None else _paddle.gradient_of(parameter)
    return "" if gradient is None else _paddle.dtype_name(gradient)


def _describe(batch: list[Tensor]) -> dict[str, Any]:
    return {
        "shapes": crc32(repr([parameter.shape for parameter in batch]).encode()),
        "dtypes": [_dtype_of_gradient(parameter) for parameter in batch],
    }


def _require_same_parameters(descriptions: list[dict[str, Any]], group: Group) -> None:
    first = descriptions[0]
    for rank, other in zip(group.ranks, descriptions, strict=True):
        if other["shapes"] != first["shapes"]:
            raise ValueError(
                f"Ranks {group.ranks[0]} and {rank} should hold copies of the same parameters, but "
                f"list {len(first['dtypes'])} and {len(other['dtypes'])} of them, or of different "
                "shapes. Pass the same ones in the same order, and check the marks with describe()."
            )


def _reduce(parameters: Iterable[tuple[Tensor, str]], group: Group, divisor: int) -> None:
    if group.nranks == 1 and divisor == 1:
        return
    for dtype, bucket in _buckets(parameters):
        flat = paddle.concat([_flat_gradient(each, each.shape, dtype) for each in bucket])
        flat = collectives.all_reduce(flat, group) / divisor
        pieces = paddle.split(flat, [prod(each.shape) for each in bucket])
        for parameter, piece in zip(bucket, pieces, strict=True):
            _store(parameter, piece, dtype)


def _buckets(parameters: Iterable[tuple[Tensor, str]]) -> Iterator[tuple[str, list[Tensor]]]:
    filling: dict[str, list[Tensor]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for parameter, dtype in parameters:
        size = prod(parameter.shape)
        if not dtype or size == 0:
            continue
        if filling[dtype] and sizes[dtype] + size > _BUCKET_ELEMENTS:
            yield dtype, filling.pop(dtype)
            sizes[dtype] = 0
        filling[dtype].append(parameter)
        sizes[dtype] += size
    yield from filling.items()


def _flat_gradient(parameter: Tensor | None, shape: list[int], dtype: str) -> Tensor:
    """Half types are summed in float32: the sum may overflow where the mean does not."""
    wide = "float64" if dtype == "float64" else "float32"
    gradient = None if parameter is None else _paddle.gradient_of(parameter)
    if gradient is None:
        return paddle.zeros([prod(shape)], wide)
    return gradient.reshape([-1]).astype(wide)


def _store(parameter: Tensor, flat: Tensor, dtype: str) -> None:
    gradient = _paddle.gradient_of(parameter)
    if gradient is None:
        _paddle.set_gradient(parameter, flat.reshape(parameter.shape).astype(dtype).clone())
    else:
        paddle.assign(flat.reshape(gradient.shape).astype(gradient.dtype), gradient)


def _sum_over_stages(parameter: Tensor | None, shape: list[int], group: Group) -> None:
    if dtype := max(collectives.all_gather_json(_dtype_of_gradient(parameter), group)):
        total = collectives.all_reduce(_flat_gradient(parameter, shape, dtype).clone(), group)
        if parameter is not None:
            _store(parameter, total, dtype)
