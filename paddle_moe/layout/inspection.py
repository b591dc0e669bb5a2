"""Shows who holds what, and finds or mends copies that differ."""

import math
from collections.abc import Iterable, Sequence
from hashlib import sha256

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _paddle
from paddle_moe.comm import collectives
from paddle_moe.layout import marks
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.layout.names import named
from paddle_moe.layout.ties import find_ties
from paddle_moe.reduce import views


def check_replicas(parameters: Iterable[Tensor], layout: Layout) -> list[str]:
    """The names of the parameters whose copies differ in any bit: the same list on every rank.

    Every rank must call it. It copies each parameter to the host, so do not call it every step.
    Pass `model.named_parameters()` to get those names.
    """
    require_layout(layout)
    with collectives.failing_together(layout.world):
        listed = named(parameters)
    digests = {id(parameter): digest(parameter) for _, parameter in listed}
    names = {id(parameter): name for name, parameter in listed}
    drifted = []
    for axis in ("dp", "stage", "expert_dp", "expert_copies"):
        held = [id(p) for _, p in listed if layout._grid.axis_of_copies(marks.read(p)) == axis]
        on_ranks = collectives.all_gather_json([digests[key] for key in held], layout._groups[axis])
        for index, key in enumerate(held):
            if any(theirs[index : index + 1] != [digests[key]] for theirs in on_ranks):
                drifted.append(names[key])
    for tie in find_ties([parameter for _, parameter in listed], layout):
        on_stages = collectives.all_gather_json(digests.get(id(tie.parameter)), layout.pp_group)
        if tie.parameter is not None and len({on_stages[stage] for stage in tie.stages}) > 1:
            drifted.append(names[id(tie.parameter)])
    return sorted(
        {n for theirs in collectives.all_gather_json(drifted, layout.world) for n in theirs}
    )


def digest(parameter: Tensor) -> str:
    return sha256(parameter.numpy().tobytes()).hexdigest()[:16]


@paddle.no_grad()
@_paddle.without_auto_cast()
def equalise_copies(parameters: Iterable[Tensor], layout: Layout) -> None:
    """Gives every copy the values of the first."""
    for parameter in parameters:
        group = layout._groups[layout._grid.axis_of_copies(marks.read(parameter))]
        if group.nranks > 1:
            paddle.assign(collectives.broadcast(parameter.detach(), group), parameter.detach())


def describe(parameters: Iterable[Tensor], layout: Layout) -> str:
    """Prints and returns a table of this rank's parameters. It does not communicate.

    `copies` are the ranks that should hold the same values, and `owner` those whose gradient goes
    into the norm. The first line has the bytes that the rank keeps in training with Adam and
    DistributedOptimizer, where half types have float32 masters and gradients.
    """
    require_layout(layout)
    rows = [["parameter", "shape", "role", "copies", "owner"]]
    kept = np.zeros(3)
    for name, parameter in named(parameters):
        mark = marks.read(parameter)
        holders, copies, _ = layout.placement(parameter)
        kept += _bytes_kept(parameter, next(len(each) for each in copies if layout.rank in each))
        owner = _ranks(copies[0])
        owner = "first copy" if mark.later_copy else owner if mark.clipped else "none"
        rows.append([name, str(list(parameter.shape)), _role(mark), _ranks(holders), owner])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    sizes = "{:,.0f} bytes of weights, {:,.0f} of gradients and {:,.0f} of Adam's state".format(
        *kept
    )
    text = "\n".join([f"Rank {layout.rank} of {layout} keeps {sizes}", *lines])
    print(text)
    return text


def _bytes_kept(parameter: Tensor, slices: int) -> tuple[float, float, float]:
    size, width = math.prod(parameter.shape), parameter.element_size()
    if parameter.stop_gradient:
        return size * width, 0, 0
    view = views.view_of(parameter)
    gradient = max(width, 4) if view is None or view.is_widened else width
    return size * width, size * gradient, size * (12 if width == 2 else 2 * width) / slices


def _role(mark: marks.Marks) -> str:
    notes = {
        f"split over {'expert_tp' if mark.expert else 'tp'}": mark.split,
        "tied": mark.first_copy or mark.later_copy,
        "on every stage": mark.on_every_stage,
        "sequence parallel": mark.sequence_parallel,
        "not clipped": not mark.clipped,
    }
    return ", ".join([mark.label, *(note for note, applies in notes.items() if applies)])


def _ranks(ranks: Sequence[int]) -> str:
    if len(ranks) > 6:
        return f"{ranks[0]},{ranks[1]},...,{ranks[-1]} ({len(ranks)})"
    return ",".join(map(str, ranks))
