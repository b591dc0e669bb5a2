"""Reads a step's micro-batches, and has the ranks agree on them before anything runs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe.comm import collectives, handshake
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.plan import PARTLY_FROZEN
from paddle_moe.models.batches import Batch
from paddle_moe.sharding.bounds import require_below, require_in_vocabulary
from paddle_moe.sharding.layers import IGNORED_LABEL

_NEEDED, _OPTIONAL = {"input_ids", "labels"}, {"attention_mask", "position_ids"}
_BY_DP_RANK = "Ranks with the same layout.dp_rank need the same, on every stage and tp rank."


class Report(NamedTuple):
    """What a rank tells the others."""

    refuses: int = 0
    batches: int = 0
    shapes: int = 0  # a checksum
    settings: int = 0  # likewise
    moe_layers: int = 0
    z_layers: int = 0
    experts: int = 0
    tie: int = 0  # 1 for a tied weight that is trained, and 2 for a frozen one


def checksum(value: object) -> int:
    return crc32(repr(value).encode()) >> 1


def read(given: Any, make: Callable[..., Batch]) -> list[Batch]:
    batches = []
    for index, each in enumerate(_checks.sequence("batches", given, of="dicts, one a micro-batch")):
        _checks.instance(f"batches[{index}]", each, Mapping, "a dict")
        names = {str(name) for name, value in each.items() if value is not None}
        missing, unexpected = sorted(_NEEDED - names), sorted(names - _NEEDED - _OPTIONAL)
        if problems := _checks.listing(missing=missing, unexpected=unexpected):
            raise ValueError(
                f"batches[{index}] needs input_ids and labels, and may have attention_mask and "
                f"position_ids. {problems}"
            )
        batches.append(make(**{name: each[name] for name in names}))
    return batches


def filler(make: Callable[..., Batch]) -> Batch:
    """A micro-batch of nothing but padding, for a rank that has fewer than others."""
    nothing = paddle.zeros([1, 1], "int64")
    return make(input_ids=nothing, attention_mask=nothing, labels=nothing)


def agree(own: Report | Exception, layout: Layout | None) -> list[Report]:
    """Each stage's report, with the most batches that any rank has. It raises on all ranks."""
    failure = own if isinstance(own, Exception) else None
    words = np.array(Report(refuses=1) if failure else own, np.int32)
    rows = words[None] if layout is None else handshake.all_gather(words)
    every = [Report(*row) for row in rows.tolist()]
    if failure is not None and layout is None:
        raise failure
    if layout is not None and any(each.refuses for each in every):
        collectives.raise_together(failure, layout.world)
    if not (most := max(each.batches for each in every)):
        raise ValueError("batches is empty on every rank. Pass one micro-batch or more.")
    if layout is None:
        return every
    if len({each.tie for each in every} - {0}) > 1:
        raise ValueError(PARTLY_FROZEN)
    first_of_replica: dict[int, int] = {}
    for rank, (place, each) in enumerate(zip(layout.grid.places, every, strict=True)):
        if each.settings != every[0].settings:
            raise ValueError(
                f"Ranks 0 and {rank} differ in their call, its coefficients or the model's dtype. "
                "Make the same call on every rank."
            )
        if each.shapes != every[first := first_of_replica.setdefault(place.dp, rank)].shapes:
            raise ValueError(f"Ranks {first} and {rank} have different batches. {_BY_DP_RANK}")
    by_stage = {place.pp: each for place, each in zip(layout.grid.places, every, strict=True)}
    return [by_stage[stage]._replace(batches=most) for stage in range(layout.pp)]


@without_auto_cast()
def counted_tokens(batches: list[Batch], vocab_size: int, layout: Layout | None) -> Tensor:
    """Their number over all ranks. On the way it checks the values, alike on all ranks."""
    ids = paddle.concat([each.ids.astype("int64").flatten() for each in batches])
    targets = paddle.concat(
        [each.targets.flatten() for each in batches if each.targets is not None]
    )
    is_counted = (targets != IGNORED_LABEL).astype("int64")
    labels, count = targets * is_counted, is_counted.sum().reshape([1])
    extremes = paddle.stack([-ids.min(), ids.max(), -labels.min(), labels.max()])
    if layout is not None and layout.world_size > 1:
        shapes = paddle.concat([each.places_and_ends() for each in batches])
        mark = ((ids + 31 * targets + 977 * shapes) * paddle.arange(1, ids.shape[0] + 1)).sum()
        marks = paddle.stack([mark, -mark])
        for group in (layout.tp_group, layout.pp_group):
            marks = collectives.all_reduce(marks, group, largest=True)
        extremes = paddle.concat([extremes, (marks.sum(keepdim=True) != 0).astype("int64")])
        extremes = collectives.all_reduce(extremes, layout.world, largest=True)
        count = collectives.all_reduce(count, layout.dp_group)
        require_below("The batches", extremes[4:], 1, lambda _: f"different tokens. {_BY_DP_RANK}")
    for name, at in (("ids", 0), ("labels", 2)):
        ends = paddle.stack([-extremes[at], extremes[at + 1]])
        require_in_vocabulary(f"The batches' {name}", ends, vocab_size)
    return count.sum()
