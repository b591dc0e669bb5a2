"""What ranks compare once, before a clip's first all-reduce."""

from typing import Any
from zlib import crc32

from paddle_moe._paddle.tensors import has_distinct_values, has_float_values
from paddle_moe.clip.gradients import Gradients
from paddle_moe.clip.options import Options
from paddle_moe.clip.ownership import Ownership
from paddle_moe.comm import collectives
from paddle_moe.interop import calls, data_parallel
from paddle_moe.layout.replicas import fingerprint_of
from paddle_moe.layout.spec import spec_of
from paddle_moe.reduce import tracking


def require_same_options(options: Options, clip_norm: float, ownership: Ownership) -> None:
    own = {"clip_norm": repr(clip_norm), **options.to_compare(), "layout": str(ownership)}
    (ranks, first), *others = collectives.all_gather_distinct(own, ownership.group)
    for their_ranks, theirs in others:
        name = next(name for name in first if first[name] != theirs[name])
        raise ValueError(
            differing_option(name, {ranks[0]: first[name], their_ranks[0]: theirs[name]})
        )


def differing_option(name: str, by_rank: dict[int, Any]) -> str:
    first, other = (f"{value} on rank {rank}" for rank, value in by_rank.items())
    return f"The clip has {name}={first}, but {name}={other}. Give every rank the same."


def are_whole(ownership: Ownership, gradients: Gradients) -> bool:
    """Whether a layout with ZeRO is being stepped without it, so that no rank has a mere slice."""
    call, group = gradients.call, ownership.group
    if not ownership.uses_zero or group is None or (call is not None and call.are_slices):
        return False
    parameters, listing = [p for p in gradients.known_parameters() if has_float_values(p)], None
    reductions = filter(None, map(tracking.reductions.get, parameters))
    is_whole = any(each.is_whole for each in reductions)
    is_whole |= any(map(data_parallel.wrapped.get, parameters))
    if calls.fleet_wrappers().zero_over:
        is_whole = False
    elif call is not None:  # ranks that step the very same weights cannot be slicing them
        is_whole |= ownership.zero_is_fleets
        dense = (each for each in parameters if not spec_of(each).expert)
        listing = crc32(repr([(list(p.shape), fingerprint_of(p)) for p in dense]).encode())
    reports = collectives.all_gather_json([is_whole, listing], group)
    peers = (reports[group.ranks.index(rank)][1] for rank in ownership.peers("sharding"))
    is_alike = listing is not None and all(each == listing for each in peers)
    return any(each for each, _ in reports) or all(collectives.all_gather_json(is_alike, group))


def require_true_shards(ownership: Ownership, gradients: Gradients) -> None:
    """Refuses a whole weight that is marked as split, as PaddleFormers marks some experts."""
    group: Any = ownership.group
    if len(ownership.peers("tp")) * len(ownership.peers("expert_tp")) == 1:
        return
    own = {}
    for parameter, gradient in (pair for pairs in gradients.pairs() for pair in pairs):
        spec = spec_of(parameter)
        is_by_hand = spec.split and spec.layout is None and spec.split_axis is None
        if (
            is_by_hand
            and has_float_values(parameter)
            and has_float_values(gradient)
            and parameter.ndim > 1
        ):
            own[f"{fingerprint_of(parameter)} {fingerprint_of(gradient)}"] = parameter
    reports = dict(zip(group.ranks, collectives.all_gather_json(list(own), group), strict=True))
    with collectives.failing_together(group):
        for key, parameter in own.items():
            peers = ownership.peers("expert_tp" if spec_of(parameter).expert else "tp")
            is_alike = len(peers) > 1 and all(key in reports[rank] for rank in peers)
            if is_alike and not key.endswith(" 0") and has_distinct_values(parameter):
                raise ValueError(
                    f"Parameter '{spec_of(parameter).name}' is marked is_distributed, but the "
                    f"ranks {list(peers)} hold the same values and gradient, so it would count "
                    "once for each. Take the mark off, or for whole experts use "
                    "Layout(..., expert_tp=1) or fleet's ep_degree. If it is meant, pass "
                    "verify=False."
                )
