"""Finds or mends copies of a weight that differ."""

from collections.abc import Iterable
from hashlib import sha256
from zlib import crc32

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe._paddle.tensors import contiguous, has_float_values, to_numpy
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.layout.names import named
from paddle_moe.layout.spec import SUM_AXES, spec_of
from paddle_moe.layout.ties import find_ties


def check_replicas(parameters: Iterable[Tensor], layout: Layout) -> list[str]:
    """The names of the parameters whose copies differ in any bit: the same list on every rank.

    Every rank must call it. It compares checksums, which it makes on the device and then waits for.
    Pass `model.named_parameters()` to get those names.
    """
    require_layout(layout)
    with collectives.patiently(layout.world):
        listed = named(parameters)
        specs = {id(parameter): spec_of(parameter) for _, parameter in listed}
        digests = {
            id(parameter): _digest(parameter)
            for _, parameter in listed
            if (spec := specs[id(parameter)]).is_tied or layout.groups[spec.copies_axis].nranks > 1
        }
    names = {id(parameter): name for name, parameter in listed}
    drifted = []
    held_over = {axis: [k for k in digests if specs[k].copies_axis == axis] for axis in SUM_AXES}
    own = {axis: [digests[key] for key in held] for axis, held in held_over.items()}
    # One short message settles the usual case, in which all agree.
    summary = {f"{a} {layout.groups[a].ranks[0]}": crc32(repr(own[a]).encode()) for a in SUM_AXES}
    heard = {pair for e in collectives.all_gather_json(summary, layout.world) for pair in e.items()}
    all_agree = len(heard) == len(dict(heard))
    if all_agree and layout.pp == 1:
        return []
    for axis, held in {} if all_agree else held_over.items():
        kinds = collectives.all_gather_distinct(own[axis], layout.groups[axis])
        for index, key in enumerate(held):
            if any(theirs[index : index + 1] != [digests[key]] for _, theirs in kinds):
                drifted.append(names[key])
    for tie in find_ties([parameter for _, parameter in listed], layout):
        on_stages = collectives.all_gather_json(digests.get(id(tie.parameter)), layout.pp_group)
        if tie.parameter is not None and len({on_stages[stage] for stage in tie.stages}) > 1:
            drifted.append(names[id(tie.parameter)])
    return sorted(
        {n for theirs in collectives.all_gather_json(drifted, layout.world) for n in theirs}
    )


def fingerprint_of(tensor: Tensor) -> int:
    """A hash of the bits of a dense tensor of floats. It waits for the device."""
    return int(ops.Fingerprint(contiguous(tensor)))


def _digest(parameter: Tensor) -> str:
    if has_float_values(parameter):
        return f"{parameter.dtype} {parameter.shape} {fingerprint_of(parameter)}"
    return sha256(to_numpy(parameter).tobytes()).hexdigest()[:16]


@paddle.no_grad()
@without_auto_cast()
def equalise_copies(parameters: Iterable[Tensor], layout: Layout) -> None:
    """Gives every copy the values of the first."""
    for parameter in parameters:
        group = layout.groups[spec_of(parameter).copies_axis]
        if group.nranks > 1:
            paddle.assign(collectives.broadcast(parameter.detach(), group), parameter.detach())
