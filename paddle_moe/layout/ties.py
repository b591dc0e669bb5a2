"""Matches up the copies of weights that are tied across pipeline stages."""

from collections import Counter
from typing import NamedTuple

from paddle import Tensor

from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.spec import spec_of

PARTLY_FROZEN = "A tied weight is frozen on only some of its stages. Freeze it on all, or on none."


class Tie(NamedTuple):
    shape: list[int]
    parameter: Tensor | None  # None on a stage without a copy
    stages: list[int]  # those with a copy
    is_frozen: bool


def tied_by_key(parameters: list[Tensor]) -> dict[str, Tensor]:
    """Copies have one key on all stages: from `shared_weight_name`, shape and then order."""
    found: dict[str, Tensor] = {}
    seen: Counter[str] = Counter()
    for parameter in parameters:
        spec = spec_of(parameter)
        if spec.is_tied:
            kind = f"{spec.tie_name} {list(parameter.shape)}"
            seen[kind] += 1
            found[f"{kind} {seen[kind]}"] = parameter
    return found


def find_ties(parameters: list[Tensor], layout: Layout) -> list[Tie]:
    """The same list on every stage. It refuses a tie of which only some copies are frozen."""
    if layout.pp == 1:
        return []
    mine = tied_by_key(parameters)
    listing = [
        [key, each.shape, spec_of(each).first_copy, each.stop_gradient]
        for key, each in mine.items()
    ]
    ties: dict[str, Tie] = {}
    firsts, frozen = Counter[str](), Counter[str]()
    for stage, theirs in enumerate(collectives.all_gather_json(listing, layout.pp_group)):
        for key, shape, is_first, is_frozen in theirs:
            ties.setdefault(key, Tie(shape, mine.get(key), [], is_frozen)).stages.append(stage)
            firsts[key] += is_first
            frozen[key] += is_frozen
    with collectives.failing_together(layout.world):
        for key, tie in ties.items():
            if frozen[key] not in (0, len(tie.stages)):
                raise ValueError(f"{PARTLY_FROZEN} It has the shape {tie.shape}.")
            if firsts[key] != 1:
                raise ValueError(
                    f"The tied weight of shape {tie.shape} on the stages {tie.stages} has "
                    f"{firsts[key]} copies marked is_firstly_shared=True. Mark exactly one, and "
                    "tell tied weights of one shape apart with a shared_weight_name attribute."
                )
    return [tie for tie in ties.values() if len(tie.stages) > 1]
