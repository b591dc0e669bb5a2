"""Matches up the copies of weights that are tied across pipeline stages."""

from collections import Counter
from typing import NamedTuple

from paddle import Tensor

from paddle_moe.parallel import collectives, marks
from paddle_moe.parallel.layout import Layout


class Tie(NamedTuple):
    shape: list[int]
    parameter: Tensor | None  # None on a stage without a copy
    stages: list[int]  # those with a copy


def find_ties(parameters: list[Tensor], layout: Layout) -> list[Tie]:
    """The same list on every stage. Copies match by `shared_weight_name`, shape and then order."""
    if layout.pp == 1:
        return []
    mine: dict[str, Tensor] = {}
    listing = []
    seen: Counter[str] = Counter()
    for parameter in parameters:
        mark = marks.read(parameter)
        if mark.first_copy or mark.later_copy:
            kind = f"{mark.tie_name} {list(parameter.shape)}"
            seen[kind] += 1
            mine[f"{kind} {seen[kind]}"] = parameter
            listing.append([f"{kind} {seen[kind]}", parameter.shape, mark.first_copy])

    ties: dict[str, Tie] = {}
    firsts: Counter[str] = Counter()
    for stage, theirs in enumerate(collectives.all_gather_json(listing, layout.pp_group)):
        for key, shape, is_first in theirs:
            ties.setdefault(key, Tie(shape, mine.get(key), [])).stages.append(stage)
            firsts[key] += is_first
    with collectives.failing_together(layout.world):
        for key, tie in ties.items():
            if firsts[key] != 1:
                raise ValueError(
                    f"The tied weight of shape {tie.shape} on the stages {tie.stages} has "
                    f"{firsts[key]} copies marked is_firstly_shared=True. Mark exactly one, and "
                    "tell tied weights of one shape apart with a shared_weight_name attribute."
                )
    return [tie for tie in ties.values() if len(tie.stages) > 1]
