"""Moves a step's state when ZeRO slices the parameters anew."""

import math
from itertools import chain

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import device_of, flat_view, on_device
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.state import Fields, State


def slice_anew(state: State, parameters: list[Tensor], spans: dict[str, range]) -> None:
    """Moves the state into new slices, one parameter at a time. Every rank must call it."""
    left, now = {id(each): each for each in parameters}, dict(state.spans)
    state.spans = now

    def put(parameter: Tensor, whole: Fields) -> None:
        left.pop(id(parameter), None)
        now.pop(name := parameter.name, None)
        now.update({name: spans[name]} if name in spans else {})
        state.assign(parameter, whole)

    for group, own in state.sliced:
        described = [_describe(state, each) for each in own]
        on_ranks = zip(*collectives.all_gather_json(described, group), strict=True)
        for parameter, found in zip(own, on_ranks, strict=True):
            put(parameter, _gathered(state, parameter, max(found, key=len), group))
    for parameter in [each for each in left.values() if each.name in spans]:
        put(parameter, state.whole(parameter) | state.waiting.get(parameter.name, {}))


def require_whole(state: State, world: Group) -> None:
    """Refuses slices that do not add up to their parameters. Every rank must call it."""
    problem = None
    for group, own in state.sliced:
        spans = [state.spans.get(each.name, range(int(each.size))) for each in own]
        on_ranks = collectives.all_gather_json([(s.start, s.stop) for s in spans], group)
        for parameter, found in zip(own, zip(*on_ranks, strict=True), strict=True):
            ends = [
                0,
                *chain.from_iterable(sorted(e for e in found if e[0] < e[1])),
                parameter.size,
            ]
            if ends[::2] != ends[1::2]:
                problem = ValueError(
                    f"The ranks' slices of the state of '{spec_of(parameter).name}' do not add up. "
                    "Give each rank the state_dict that it has saved."
                )
    collectives.raise_together(problem, world)


def _describe(state: State, parameter: Tensor) -> dict[str, float | None]:
    """Single numbers travel in the description."""
    own = state.tensors(parameter).items()
    return {field: each.tensor.item() if each.axes == (None,) else None for field, each in own}


def _gathered(
    state: State, parameter: Tensor, described: dict[str, float | None], group: Group
) -> Fields:
    own, size = state.tensors(parameter), math.prod(parameter.shape)
    values = state.whole(parameter)
    wide, fields = "float64" if parameter.dtype == paddle.float64 else "float32", {}
    for field, number in described.items():
        whole = paddle.full([size if number is None else 1], number or 0, wide)
        if number is None and field in own:
            part = on_device(values[field], device_of(whole))
            ops.transfer(part, flat_view(whole, own[field].span or range(size)))
        fields[field] = collectives.all_reduce(whole, group) if number is None else whole
    return fields
