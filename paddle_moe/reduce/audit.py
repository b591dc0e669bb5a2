"""Compares the ranks' parameters, since the sums would hide these faults for good."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._by_parameter import ByParameter
from paddle_moe._paddle.tensors import (
    device_of,
    gradient_of,
    has_distinct_values,
    has_float_values,
    names_given_like,
)
from paddle_moe.comm import collectives
from paddle_moe.layout import agreement
from paddle_moe.layout.names import name_of
from paddle_moe.layout.replicas import fingerprint_of
from paddle_moe.reduce import tracking
from paddle_moe.reduce.plan import Batch, Plan

PERIOD = 500  # steps between two looks at the weights, each of which waits for the device
_TELLING_SIZE = 16  # fewer values may be the same on all ranks by chance
# By the ranks that hold its copies, the plan and the place in which they last matched it.
_matched: ByParameter[dict[tuple[int, ...], list[int]]] = ByParameter()


class _Listed(NamedTuple):
    """What tells a parameter from the others, on every rank."""

    values: int
    matched: list[int] | None
    name: str
    names_given: int  # of its kind. Ranks that have built other layers name copies differently

    def is_other(self, theirs: "_Listed", values_by_name: dict[str, int]) -> bool:
        """Paddle's names may differ between ranks, so they count only where values cannot tell."""
        if None not in (self.matched, theirs.matched):
            return self.matched != theirs.matched
        are_comparable = self.names_given == theirs.names_given > 0
        values = theirs.values if are_comparable else values_by_name.get(theirs.name)
        return self.name != theirs.name and values == self.values


def require_sound(plan: Plan) -> None:
    """Refuses copies that differ, and sums that are done already. Every rank must call it."""
    layout, own = plan.layout, plan.parameters
    problems = [_mismatched(plan, batch) for batch in plan.sums.values()]
    partial = [own[at] for at in plan.sums["stage"].positions[:1]]
    problems.append(_summed_already(partial, layout.tp_group, list(range(layout.tp))))
    for position, stages in plan.ties:
        copy = [] if position is None else [own[position]]
        problems.append(_summed_already(copy, layout.pp_group, stages))
    problem = next(filter(None, [*problems, _parted_tie(plan)]), None)
    collectives.raise_together(ValueError(problem) if problem else None, layout.world)
    for batch in plan.sums.values():
        for place, position in enumerate(batch.positions):
            known = _matched.get(own[position]) or _matched.put(own[position], {})
            known[tuple(batch.group.ranks)] = [plan.number, place]


def require_close(plan: Plan) -> None:
    """Refuses copies that have drifted by more than rounding. Every rank must call it."""
    problem = ValueError(text) if (text := _parted_tie(plan)) else None
    for batch in (each for each in plan.sums.values() if each.group.nranks > 1):
        own = _squares_of([plan.parameters[at] for at in batch.positions])
        (_, first), *others = collectives.all_gather_distinct(own, batch.group)
        for (rank, *_), theirs in others:
            are_close = np.isclose(theirs, first, agreement.TOLERANCE, 0, equal_nan=True)
            if not are_close.all():
                problem = ValueError(
                    f"Parameter '{plan.specs[batch.positions[are_close.argmin()]].name}' has come "
                    f"to differ between ranks {batch.group.ranks[0]} and {rank}, which should hold "
                    "copies of it. Load weights and state on every rank, and give all the same "
                    "learning rate. Then go on from a checkpoint."
                )
    collectives.raise_together(problem, plan.layout.world)


def _parted_tie(plan: Plan) -> str:
    if not plan.ties:
        return ""
    own = [None if at is None else _squares_of([plan.parameters[at]])[0] for at, _ in plan.ties]
    on_stages = zip(*collectives.all_gather_json(own, plan.layout.pp_group), strict=True)
    for (position, stages), squares in zip(plan.ties, on_stages, strict=True):
        copies = [squares[stage] for stage in stages]
        if position is not None and not np.allclose(
            copies, copies[0], agreement.TOLERANCE, 0, True
        ):
            return (
                f"The copies of the tied parameter '{plan.specs[position].name}' differ between "
                f"the stages {stages}. Set or load it on all of them, and give all one rate."
            )
    return ""


def _squares_of(parameters: list[Tensor]) -> list[float]:
    squares = np.zeros(len(parameters))
    by_device: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for place, each in enumerate(parameters):
        if has_float_values(each):
            by_device[device_of(each)][place] = each
    for own in by_device.values():
        found = ops.squared_l2_norm(list(own.values()), per_tensor=True)
        squares[list(own)] = ops.Download(found).values()
    return list(squares.tolist())


def _mismatched(plan: Plan, batch: Batch) -> str:
    """What is wrong, if anything, with parameters that the ranks take for copies."""
    if batch.group.nranks == 1:
        return ""
    ranks, parameters = tuple(batch.group.ranks), [plan.parameters[at] for at in batch.positions]
    rows = [
        _Listed(_values_of(p), (_matched.get(p) or {}).get(ranks), p.name, names_given_like(p))
        for p in parameters
    ]
    report = [rows, batch.positions, len(plan.parameters)]
    (_, first), *others = collectives.all_gather_distinct(report, batch.group)
    for (rank, *_), (their_rows, positions, length) in others:
        # Lists of one length that differ in what is frozen.
        has_moved = length == first[2] and set(positions) != set(first[1]) and _has_frozen(plan)
        our_rows, their_rows = ([_Listed(*row) for row in each] for each in (first[0], their_rows))
        values = {each.name: each.values for each in our_rows}
        values = values if values.keys() == {each.name for each in their_rows} else {}
        for place, (ours, theirs) in enumerate(zip(our_rows, their_rows, strict=True)):
            name = plan.specs[batch.positions[place]].name
            if ours.is_other(theirs, values) or (has_moved and positions[place] != first[1][place]):
                return (
                    f"Ranks {ranks[0]} and {rank} list different parameters in the place of "
                    f"'{name}', whose gradients would be mixed. Freeze the same ones on every "
                    "rank, and list them in the same order."
                )
            if ours.values != theirs.values:
                return (
                    f"Parameter '{name}' has different values on ranks {ranks[0]} and {rank}, "
                    "which should hold copies of it. If it is an expert's, mark it is_expert. If "
                    "not, start all ranks from one seed or through shard_model, and list their "
                    "parameters in the same order."
                )
    return ""


def _values_of(parameter: Tensor) -> int:
    return fingerprint_of(parameter) if has_float_values(parameter) else 0


def _has_frozen(plan: Plan) -> bool:
    return not plan.is_member.all()


def _summed_already(copy: list[Tensor], group: collectives.Group, among: list[int]) -> str:
    """The problem, if a partial gradient has been summed. `copy` has this rank's, if any."""
    is_new = len(among) > 1 and copy and tracking.reductions.get(copy[0]) is None
    gradient, own = gradient_of(copy[0]) if is_new else None, None
    if gradient is not None and gradient.is_dense() and gradient.size >= _TELLING_SIZE:
        is_finite = ops.squared_l2_norm([gradient]).item() < float("inf")
        own = fingerprint_of(gradient) if is_finite and has_distinct_values(gradient) else None
    everyone = collectives.all_gather_json(own, group)
    if own is None or any(everyone[index] != own for index in among):
        return ""
    return (
        f"The gradient of parameter '{name_of(copy[0])}' should be a partial sum, but is the same "
        "on all of its ranks, so fleet's hooks or its pipeline have summed it already. Leave that "
        "parameter out of sync_gradients."
    )
