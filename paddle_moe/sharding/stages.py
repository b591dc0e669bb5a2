"""Cuts a model into pipeline stages. Each keeps its layers under the names of the whole model."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe.comm import collectives, process_groups
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.layout import Layout
from paddle_moe.sharding.hollow import is_hollow


class Elsewhere(nn.Layer):
    """Stands in for a layer of another stage, and passes its input on."""

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return x


def is_here(layer: nn.Layer) -> bool:
    return not isinstance(layer, Elsewhere)


def of_other_stages(
    layout: Layout, first: Sequence[str], blocks: Sequence[str], last: Sequence[str]
) -> dict[str, Elsewhere]:
    """Stand-ins by path. The earlier stages take the odd blocks, since the last has the head."""
    if layout.pp > len(blocks):
        raise ValueError(f"pp={layout.pp} is more than the model's {len(blocks)} layers. Lower it.")
    (each, extra), stage = divmod(len(blocks), layout.pp), stage_of(layout)[0]
    start, stop = (at * each + min(at, extra) for at in (stage, stage + 1))
    paths = [*blocks[:start], *blocks[stop:]]
    paths += [*(first if stage > 0 else ()), *(last if stage < layout.pp - 1 else ())]
    return {path: Elsewhere() for path in paths}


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


def are_tied(embedding: nn.Layer, head: nn.Layer) -> bool:
    return not set(map(id, embedding.parameters())).isdisjoint(map(id, head.parameters()))


@paddle.no_grad()
@without_auto_cast()
def tie_ends(layout: Layout, embedding: nn.Layer, head: nn.Layer) -> None:
    """Ties the first stage's embedding to the last one's head. Every rank must call it."""
    group = pairs_of_stages(layout, [(0, layout.pp - 1)])
    for layer in filter(is_here, (embedding, head)):
        weight = layer.weight
        weight.is_firstly_shared, weight.shared_weight_name = layer is embedding, "embedding"
        if not is_hollow(weight):
            first = collectives.broadcast(weight.detach(), group, rank_of_stage(layout, 0))
            paddle.assign(first, weight.detach())
