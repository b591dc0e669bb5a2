"""What ranks compare in a layout's first reduction. Its sums would hide these for good."""

from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe.parallel import collectives
from paddle_moe.parallel.collectives import Group
from paddle_moe.parallel.inspection import digest
from paddle_moe.parallel.layout import Layout
from paddle_moe.parallel.parameters import name_of
from paddle_moe.parallel.plan import Plan

_TELLING_SIZE = 16  # fewer values may be the same on all ranks by chance


def doubts(plan: Plan) -> list[str]:
    layout, own = plan.layout, plan.parameters
    partial = plan.sums["stage"].slots
    found = [
        _summed_already(own[partial[0]] if partial else None, layout.tp_group, range(layout.tp))
    ]
    for slot, stages in plan.ties:
        found.append(_summed_already(None if slot is None else own[slot], layout.pp_group, stages))
    found.append(
        _unmarked_expert([own[s] for s, mark in plan.marks.items() if not mark.expert], layout)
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


def _unmarked_expert(dense: list[Tensor], layout: Layout) -> str:
    """A weight that differs between ranks whose other weights are the same."""
    if layout.ep == 1:
        return ""
    own = ops.squared_l2_norm(dense, per_tensor=True).tolist() if dense else []
    on_ranks = zip(*collectives.all_gather_json(own, layout.dp_group), strict=True)
    sums = [set(each) for each in on_ranks]
    differing = [p for p, each in zip(dense, sums, strict=True) if len(each) > 1]
    if not differing or not any(len(each) == 1 and each != {0} for each in sums):
        return ""
    return (
        f"Parameter '{name_of(differing[0])}' has different values on the data-parallel ranks, but "
        "its gradient is averaged like a copy's. If it is an expert's, mark it is_expert."
    )
