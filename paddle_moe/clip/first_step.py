"""What ranks compare once, before a clip's first all-reduce."""

from typing import Any

from paddle_moe import _warnings
from paddle_moe.clip.options import Options
from paddle_moe.parallel import collectives, inspection, marks
from paddle_moe.parallel.ownership import Ownership
from paddle_moe.parallel.parameters import name_of


def compare_set_ups(
    options: Options, clip_norm: float, ownership: Ownership, parameters: list[Any]
) -> None:
    own = {"clip_norm": repr(clip_norm), **options.to_compare(), "layout": str(ownership)}
    shard = None if options.verify is False else next(filter(_is_telling_shard, parameters), None)
    group: Any = ownership.group
    everyone = collectives.all_gather_json(
        [own, shard is not None and inspection.digest(shard)], group
    )
    for rank, (theirs, _) in zip(group.ranks, everyone, strict=True):
        for name, first in everyone[0][0].items():
            if theirs[name] != first:
                raise ValueError(
                    differing_option(name, {group.ranks[0]: first, rank: theirs[name]})
                )
    if shard is None:
        return
    mark, digests = marks.read(shard), dict(zip(group.ranks, (d for _, d in everyone), strict=True))
    peers = (mark.layout.expert_tp_group if mark.expert else mark.layout.tp_group).ranks
    if len({digests.get(rank) for rank in peers}) == 1:
        _warnings.warn(
            f"The ranks {peers} should hold different shards of parameter '{name_of(shard)}', but "
            "hold the same values. DataParallel overwrites every rank's with the first's, whatever "
            "its group. Leave it out, and call paddle_moe.sync_gradients before the step."
        )


def differing_option(name: str, by_rank: dict[int, Any]) -> str:
    first, other = (f"{value} on rank {rank}" for rank, value in by_rank.items())
    return f"The clip has {name}={first}, but {name}={other}. Give every rank the same."


def _is_telling_shard(parameter: Any) -> bool:
    """One that we have cut, and whose values would not be alike on all ranks anyway."""
    mark = marks.read(parameter)
    if not mark.split or mark.layout is None or parameter.ndim < 2:
        return False
    values = parameter.numpy()
    return bool(values.size and values.min() != values.max())
