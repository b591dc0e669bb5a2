"""What ranks compare once, in a clip's first step."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import paddle.distributed as dist

from paddle_moe import _paddle, _warnings, ops
from paddle_moe.clip.options import Options
from paddle_moe.clip.ownership import Ownership
from paddle_moe.comm import collectives, process_groups
from paddle_moe.layout import inspection, marks
from paddle_moe.layout.names import name_of


def compare_set_ups(
    options: Options, clip_norm: float, ownership: Ownership, parameters: list[Any]
) -> None:
    own = {"clip_norm": repr(clip_norm), **options.to_compare(), "layout": str(ownership)}
    looked_at = [] if options.verify is False else parameters
    shard = next(filter(_is_telling_shard, looked_at), None)
    is_split = len(ownership.expert_shards) > 1
    expert = next(filter(_is_telling_expert, looked_at), None) if is_split else None
    group: Any = ownership.group
    digests = [each is not None and inspection.digest(each) for each in (shard, expert)]
    everyone = dict(
        zip(group.ranks, collectives.all_gather_json([own, digests], group), strict=True)
    )
    for rank, (theirs, _) in everyone.items():
        for name, first in everyone[group.ranks[0]][0].items():
            if theirs[name] != first:
                raise ValueError(
                    differing_option(name, {group.ranks[0]: first, rank: theirs[name]})
                )

    def are_alike(ranks: Sequence[int], which: int) -> bool:
        return all(
            each in everyone and everyone[each][1][which] == digests[which] for each in ranks
        )

    if shard is not None:
        mark = marks.read(shard)
        peers = (mark.layout.expert_tp_group if mark.expert else mark.layout.tp_group).ranks
        if are_alike(peers, 0):
            _warnings.warn(
                f"The ranks {peers} should hold different shards of parameter '{name_of(shard)}', "
                "but hold the same values. DataParallel overwrites every rank's with the first's, "
                "whatever its group. Leave it out, and call paddle_moe.sync_gradients before the "
                "step."
            )
    if expert is not None and are_alike(ownership.expert_shards, 1):
        _warnings.warn(
            f"The expert parameter '{name_of(expert)}' is marked is_distributed, but the ranks "
            f"{list(ownership.expert_shards)} hold the same values, so it counts once for each. "
            "If experts are not split, use Layout(..., expert_tp=1) or fleet's ep_degree, or take "
            "the mark off."
        )


def differing_option(name: str, by_rank: dict[int, Any]) -> str:
    first, other = (f"{value} on rank {rank}" for rank, value in by_rank.items())
    return f"The clip has {name}={first}, but {name}={other}. Give every rank the same."


def require_reduced_main_grads(pairs: Iterable[tuple[Any, Any]]) -> bool:
    """For a clip that makes no all-reduce. Returns False if 0 or inf leave the question open.

    DataParallel never sees a `main_grad`, and only its values show whether the user has reduced it.
    """
    if (size := dist.get_world_size()) == 1:
        return True
    wide = [(each, gradient) for each, gradient in pairs if hasattr(each, "main_grad")]
    if not wide:
        return True
    averaged = _paddle.data_parallel_ranks()
    wide = [pair for pair in wide if len(averaged.get(id(pair[0]), ())) == size]
    if not wide:
        return True
    dense = [gradient for _, gradient in wide if gradient is not None and gradient.is_dense()]
    own = ops.squared_l2_norm(dense).item() if dense else 0.0
    totals = collectives.all_gather_json(own, process_groups.world())
    if not all(map(math.isfinite, totals)) or not any(totals):
        return False
    if not math.isclose(min(totals), max(totals), rel_tol=1e-6):
        raise ValueError(
            "The gradients in main_grad differ between ranks: DataParallel, which is also fleet's "
            "model under pure data parallelism, does not reduce those. Call "
            "paddle_moe.sync_gradients before the step, or use DistributedOptimizer."
        )
    return True


def _is_telling_shard(parameter: Any) -> bool:
    """One that we have cut."""
    mark = marks.read(parameter)
    return mark.split and mark.layout is not None and _has_own_values(parameter)


def _is_telling_expert(parameter: Any) -> bool:
    """PaddleFormers marks experts as split even where they are whole."""
    mark = marks.read(parameter)
    return mark.expert and mark.split and mark.layout is None and _has_own_values(parameter)


def _has_own_values(parameter: Any) -> bool:
    """Biases and constants may be alike on all ranks anyway."""
    return parameter.ndim > 1 and _paddle.has_distinct_values(parameter)
