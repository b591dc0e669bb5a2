"""What ranks compare in a layout's first reduction. Its sums would hide these for good."""

from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.inspection import digest
from paddle_moe.layout.names import name_of
from paddle_moe.reduce.plan import Plan

_TELLING_SIZE = 16  # fewer values may be the same on all ranks by chance


def doubts(plan: Plan, steps_weights: bool) -> list[str]:
    layout, own = plan.layout, plan.parameters
    partial = plan.sums["stage"].positions
    found = [
        _summed_already(own[partial[0]] if partial else None, layout.tp_group, range(layout.tp))
    ]
    for position, stages in plan.ties:
        found.append(
            _summed_already(None if position is None else own[position], layout.pp_group, stages)
        )
    dense = [own[position] for position, mark in plan.marks.items() if not mark.expert]
    experts = [own[position] for position, mark in plan.marks.items() if mark.expert]
    differing: list[Tensor] = []
    are_others_alike = False
    if steps_weights or layout.ep > 1:
        differing, are_others_alike = _differing(dense, layout.dp_group)
    if steps_weights:
        differing += _differing(experts, layout.expert_dp_group)[0]
    if differing and (steps_weights or are_others_alike):
        found.append(
            f"Parameter '{name_of(differing[0])}' has different values on the data-parallel ranks, "
            "but its gradient is averaged like a copy's. If it is an expert's, mark it is_expert. "
            "If not, start all ranks from one seed or through shard_model, and list their "
            "parameters in the same order."
        )
    return [doubt for doubt in found if doubt]


def _summed_already(parameter: Tensor | None, group: Group, among: range | list[int]) -> str:
    gradient = None if parameter is None else _paddle.gradient_of(parameter)
    own = ""
    if len(among) > 1 and gradient is not None:
        values = gradient.numpy()
        if values.size >= _TELLING_SIZE and values.min() < values.max():
            own = digest(gradient)
    everyone = collectives.all_gather_json(own, group)
    if not own or any(everyone[index] != own for index in among):
        return ""
    return (
        f"The gradient of parameter '{name_of(parameter)}' should be a partial sum, but is the "
        "same on all of its ranks. Fleet's hooks or its pipeline have probably summed it already, "
        "and now it is too large. Leave that parameter out of sync_gradients."
    )


def _differing(weights: list[Tensor], group: Group) -> tuple[list[Tensor], bool]:
    """Those that differ between the ranks, and whether another is tellingly the same."""
    own = ops.squared_l2_norm(weights, per_tensor=True).tolist() if weights else []
    on_ranks = zip(*collectives.all_gather_json(own, group), strict=True)
    sums = [set(each) for each in on_ranks]
    differing = [p for p, each in zip(weights, sums, strict=True) if len(each) > 1]
    return differing, any(len(each) == 1 and each != {0} for each in sums)
