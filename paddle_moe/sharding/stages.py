"""Splits a model into pipeline stages. Each keeps its layers under the whole model's names."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.layout import Layout
from paddle_moe.sharding.lazy_init import is_unfilled


class OnOtherStage(nn.Layer):
    """Takes the place of a layer that another pipeline stage runs, and passes its input on.

    For a tied embedding or head it keeps the `weight`, so that both copies have the whole model's
    names, and code that goes by those treats them alike.
    """

    def __init__(self, weight: Tensor | None = None) -> None:
        super().__init__()
        if weight is not None:
            self.weight = weight

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return x


def is_here(layer: nn.Layer) -> bool:
    """Tells whether this pipeline stage runs a layer.

    Args:
        layer: A block, an embedding or a head, inside any wrappers.

    Returns:
        False if another stage runs it.
    """
    _checks.instance("layer", layer, nn.Layer, "a paddle.nn.Layer")
    return not any(isinstance(each, OnOtherStage) for each in layer.sublayers(include_self=True))


def of_other_stages(
    layout: Layout, first: Sequence[str], blocks: Sequence[str], last: Sequence[str]
) -> dict[str, OnOtherStage]:
    """Placeholders by path. The earlier stages take the odd blocks, as the last has the head."""
    if layout.pp > len(blocks):
        raise ValueError(f"pp={layout.pp} is more than the model's {len(blocks)} layers. Lower it.")
    (each, extra), stage = divmod(len(blocks), layout.pp), stage_of(layout)[0]
    start, stop = (at * each + min(at, extra) for at in (stage, stage + 1))
    paths = [*blocks[:start], *blocks[stop:]]
    paths += [*(first if stage > 0 else ()), *(last if stage < layout.pp - 1 else ())]
    return {path: OnOtherStage() for path in paths}


def pairs_of_stages(layout: Layout, pairs: Sequence[tuple[int, int]]) -> Group:
    """This rank's group with its peer in another stage. Every rank must call it."""
    lines = layout.grid.parts("pp")
    stage_of = [each.pp for each in layout.grid.places]
    parts = [tuple(r for r in line if stage_of[r] in pair) for line in lines for pair in pairs]
    paired = {rank for part in parts for rank in part}
    return process_groups.split(parts + [(r,) for r in range(layout.world_size) if r not in paired])


def rank_of_stage(layout: Layout, stage: int) -> int:
    return next(r for r in layout.pp_group.ranks if layout.grid.places[r].pp == stage)


def stage_of(layout: Layout | None) -> tuple[int, int]:
    """This rank's stage, and how many come after it."""
    own = 0 if layout is None else layout.grid.places[layout.rank].pp
    return own, 0 if layout is None else layout.pp - 1 - own


def tied_weight(embedding: nn.Layer, head: nn.Layer) -> Tensor | None:
    shared = set(map(id, head.parameters()))
    return next((each for each in embedding.parameters() if id(each) in shared), None)


def for_an_end(layout: Layout, tied: Tensor | None) -> OnOtherStage:
    """A placeholder for the embedding or the head."""
    return OnOtherStage(tied if 0 in stage_of(layout) else None)


@paddle.no_grad()
@without_auto_cast()
def tie_ends(layout: Layout, weight: Tensor | None) -> None:
    """Ties the first stage's copy of a weight to the last one's. Every rank must call it."""
    if weight is None or layout.pp == 1:
        return
    group, place = pairs_of_stages(layout, [(0, layout.pp - 1)]), stage_of(layout)
    if 0 in place:
        weight.is_firstly_shared, weight.shared_weight_name = place[0] == 0, "embedding"
        if not is_unfilled(weight):
            first = collectives.broadcast(weight.detach(), group, rank_of_stage(layout, 0))
            paddle.assign(first, weight.detach())
