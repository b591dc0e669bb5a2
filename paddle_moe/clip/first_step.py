"""Checks with the other ranks, before a clip's first all-reduce, that the job is set up right."""

import math
from collections import defaultdict
from typing import Any
from zlib import crc32

from paddle import Tensor

from paddle_moe._paddle.fleet import fleet_topology
from paddle_moe._paddle.tensors import dtype_name, has_distinct_values, has_float_values, is_freed
from paddle_moe.clip.context import Gradients, Pair, StepContext
from paddle_moe.clip.options import ClipOptions
from paddle_moe.comm import collectives
from paddle_moe.layout import records
from paddle_moe.layout.replica_check import fingerprint_of, squares_of
from paddle_moe.layout.spec import is_in_a_seen_pipeline, name_of, spec_of
from paddle_moe.layout.topology import Topology


def require_same_options(options: ClipOptions, clip_norm: float, topology: Topology) -> None:
    """Raises on all ranks if their clips have different options."""
    own = {"clip_norm": repr(clip_norm), **options.to_compare(), "layout": str(topology)}
    (ranks, first), *others = collectives.all_gather_distinct(own, topology.group)
    for their_ranks, theirs in others:
        name = next(name for name in first if first[name] != theirs[name])
        raise ValueError(
            differing_option(name, {ranks[0]: first[name], their_ranks[0]: theirs[name]})
        )


def differing_option(name: str, by_rank: dict[int, Any]) -> str:
    first, other = (f"{value} on rank {rank}" for rank, value in by_rank.items())
    return f"The clip has {name}={first}, but {name}={other}. Give every rank the same."


def are_whole(topology: Topology, gradients: Gradients, context: StepContext) -> bool:
    """Whether a layout with ZeRO is being stepped without it, so that gradients are whole."""
    if not topology.uses_zero or (group := topology.group) is None or context.are_partitions:
        return False
    parameters, listing = list(filter(has_float_values, gradients.known_parameters(context))), None
    own = list(map(records.read, parameters))
    is_whole = any(e.data_parallel or (e.reduction and e.reduction.is_whole) for e in own)
    if context.callers.fleet.zero_ranks:
        is_whole = False
    elif context.optimizer is not None:
        # Ranks that step the very same weights cannot be partitioning them.
        is_whole |= topology.zero_is_fleets
        dense = (each for each in parameters if not spec_of(each).expert)
        listing = crc32(repr([(list(p.shape), fingerprint_of(p)) for p in dense]).encode())
    reports = collectives.all_gather_json([is_whole, listing], group)
    peers = (reports[group.ranks.index(rank)][1] for rank in topology.peers("sharding"))
    is_alike = listing is not None and all(each == listing for each in peers)
    return any(each for each, _ in reports) or all(collectives.all_gather_json(is_alike, group))


def require_true_shards(topology: Topology, pairs: list[Pair]) -> None:
    """Raises for an unsharded weight with `is_distributed`, as some of PaddleFormers' experts."""
    group: Any = topology.group
    if len(topology.peers("tp")) * len(topology.peers("expert_tp")) == 1:
        return
    own = {}
    for parameter, gradient in pairs:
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
            peers = topology.peers("expert_tp" if spec_of(parameter).expert else "tp")
            is_alike = len(peers) > 1 and all(key in reports[rank] for rank in peers)
            if is_alike and not key.endswith(" 0") and has_distinct_values(parameter):
                raise ValueError(
                    f"Parameter '{spec_of(parameter).name}' has is_distributed=True, but the ranks "
                    f"{list(peers)} hold the same values and gradient, so it would count once for "
                    "each. Unset that attribute, or for whole experts use Layout(..., "
                    "expert_tp=1) or fleet's ep_degree. If it is meant, pass verify=False."
                )


def require_declared_ties(topology: Topology, pairs: list[Pair], context: StepContext) -> bool:
    """Raises on all ranks for weights that look tied across fleet's stages, but do not say so.

    Replicas of a tied weight have the same values and the same gradient. Stages that merely start
    from one seed differ in their gradients. Returns False if gradients of 0 or inf leave it open.
    """
    hybrid = fleet_topology()
    if hybrid is None or len(topology.peers("pp")) == 1:
        return True
    given = {p.name: (p, gradient) for p, gradient in pairs if isinstance(p, Tensor)}
    every = context.callers.fleet.zero_parameters or [p for p, _ in given.values()]
    weights = _also_on_other_stages(list(filter(_may_be_tied, every)), hybrid)
    own = []
    for key, weight in weights:
        gradient = given.get(weight.name, (None, None))[1]
        counts = topology.placement(spec_of(weight)).counts
        own.append([key, name_of(weight), squares_of([gradient])[0] if counts else 0.0])

    totals: dict[str, dict[tuple[int, str], float]] = defaultdict(lambda: defaultdict(float))
    report = [hybrid.get_stage_id(), own]
    for stage, rows in collectives.all_gather_json(report, topology.group):
        for key, name, squares in rows:
            totals[key][stage, name] += squares
    for key, replicas in totals.items():
        # ZeRO adds each copy up in another order, which shows in bf16 or fp16.
        _require_different(replicas, 1e-3 if topology.uses_zero and "float16" in key else 1e-6)
    return not any(
        len({stage for (stage, _), total in replicas.items() if not 0 < total < math.inf}) > 1
        for replicas in totals.values()
    )


def _may_be_tied(weight: Tensor) -> bool:
    spec = spec_of(weight)
    is_declared = spec.is_tied or spec.on_every_stage or not spec.clipped
    is_usable = weight.is_dense() and not weight.stop_gradient and not is_freed(weight)
    return is_usable and not is_declared and not is_in_a_seen_pipeline(weight)


def _also_on_other_stages(weights: list[Tensor], hybrid: Any) -> list[tuple[str, Tensor]]:
    measured = zip(weights, squares_of(weights), strict=True)
    keys = [f"{dtype_name(each)} {list(each.shape)} {total!r}" for each, total in measured]
    stages = collectives.all_gather_json(keys, hybrid.get_pipe_parallel_group())
    del stages[hybrid.get_stage_id()]
    elsewhere = {key for theirs in stages for key in theirs}
    found = ((key, each) for key, each in zip(keys, weights, strict=True) if key in elsewhere)
    return [(key, each) for key, each in found if has_distinct_values(each)]


def _require_different(replicas: dict[tuple[int, str], float], tolerance: float) -> None:
    for (stage, name), total in replicas.items():
        for (other, _), theirs in replicas.items():
            is_alike = math.isclose(total, theirs, rel_tol=tolerance)
            if other > stage and is_alike and 0 < total < math.inf:
                raise ValueError(
                    f"Parameter '{name}' of stage {stage} has the values and the gradient of one "
                    f"on stage {other}. If they are tied, the norm would count them twice. Make "
                    "the clip before fleet's pipeline first runs, or declare the tie: set "
                    "is_firstly_shared=True on the first replica, and False on the others. If "
                    "they are not tied, set it to True on the first alone."
                )
