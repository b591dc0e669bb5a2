"""Refuses weights that look tied across fleet's stages, where no pipeline has shown its ties."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.fleet import fleet_topology
from paddle_moe._paddle.tensors import dtype_name, has_distinct_values, is_freed
from paddle_moe.clip.ownership import Ownership
from paddle_moe.comm import collectives
from paddle_moe.interop import calls, marks
from paddle_moe.layout.names import name_of
from paddle_moe.layout.spec import spec_of


def require_none(ownership: Ownership, pairs: Iterable[tuple[Any, Tensor | None]]) -> bool:
    """Refuses unmarked ties, on all ranks. False if gradients of 0 or inf leave it open.

    Copies of a tied weight have the same values and the same gradient. Stages that merely start
    from one seed differ in their gradients.
    """
    topology = fleet_topology()
    if topology is None or len(ownership.peers("pp")) == 1:
        return True
    given = {p.name: (p, gradient) for p, gradient in pairs if isinstance(p, Tensor)}
    every = calls.fleet_wrappers().divided or [p for p, _ in given.values()]
    weights = _also_on_other_stages(list(filter(_is_unknown, every)), topology)
    own = []
    for key, weight in weights:
        gradient = given.get(weight.name, (None, None))[1]
        counts = ownership.placement(spec_of(weight)).counts
        own.append([key, name_of(weight), _squares(gradient) if counts else 0.0])

    totals: dict[str, dict[tuple[int, str], float]] = defaultdict(lambda: defaultdict(float))
    report = [topology.get_stage_id(), own]
    for stage, rows in collectives.all_gather_json(report, ownership.group):
        for key, name, squares in rows:
            totals[key][stage, name] += squares
    for key, copies in totals.items():
        # ZeRO adds each copy up in another order, which shows in a half type.
        _require_different(copies, 1e-3 if ownership.uses_zero and "float16" in key else 1e-6)
    return not any(
        len({stage for (stage, _), total in copies.items() if not 0 < total < math.inf}) > 1
        for copies in totals.values()
    )


def _is_unknown(weight: Tensor) -> bool:
    spec = spec_of(weight)
    is_declared = spec.is_tied or spec.on_every_stage or not spec.clipped
    is_usable = weight.is_dense() and not weight.stop_gradient and not is_freed(weight)
    return is_usable and not is_declared and not marks.is_in_a_seen_pipeline(weight)


def _also_on_other_stages(weights: list[Tensor], topology: Any) -> list[tuple[str, Tensor]]:
    squares = ops.squared_l2_norm(weights, per_tensor=True).tolist() if weights else []
    measured = zip(weights, squares, strict=True)
    keys = [f"{dtype_name(each)} {list(each.shape)} {total!r}" for each, total in measured]
    stages = collectives.all_gather_json(keys, topology.get_pipe_parallel_group())
    del stages[topology.get_stage_id()]
    elsewhere = {key for theirs in stages for key in theirs}
    found = ((key, each) for key, each in zip(keys, weights, strict=True) if key in elsewhere)
    return [(key, each) for key, each in found if has_distinct_values(each)]


def _squares(gradient: Tensor | None) -> float:
    is_usable = gradient is not None and gradient.is_dense() and not is_freed(gradient)
    return ops.squared_l2_norm([gradient]).item() if is_usable else 0.0


def _require_different(copies: dict[tuple[int, str], float], tolerance: float) -> None:
    for (stage, name), total in copies.items():
        for (other, _), theirs in copies.items():
            is_alike = math.isclose(total, theirs, rel_tol=tolerance)
            if other > stage and is_alike and 0 < total < math.inf:
                raise ValueError(
                    f"Parameter '{name}' of stage {stage} has the values and the gradient of one "
                    f"on stage {other}. If they are tied, the norm would count them twice. Make "
                    "the clip before fleet's pipeline first runs, or declare the tie: set "
                    "is_firstly_shared=True on the first copy, and False on the others. If they "
                    "are not tied, set it to True on the first alone."
                )
