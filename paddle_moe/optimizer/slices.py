"""Which elements of each parameter this rank steps, and the optimizer's state for them."""

import math
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _checks, _paddle, ops
from paddle_moe._paddle import ParamGroup
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.interop import declared
from paddle_moe.layout.names import name_of
from paddle_moe.optimizer.state import State
from paddle_moe.reduce import buckets
from paddle_moe.reduce.flat import FlatReducer
from paddle_moe.reduce.plan import Mask

Fields = dict[str, Tensor]  # a parameter's state
_OF_ADAM = ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")


class Slices:
    def __init__(self, reducer: FlatReducer) -> None:
        parameters = reducer.plan.parameters
        self.spans: dict[str, range] = {}  # as parallel/declared.py has them
        self.shared: dict[bool, tuple[Group, list[Tensor]]] = {}  # dense ones, and experts
        self._pairs: list[tuple[Tensor, Tensor] | None] = [None] * len(parameters)
        for bucket in reducer.buckets:
            own = {
                s.position: s
                for s in buckets.spans_within(bucket.spans, bucket.own, bucket.own.start)
            }
            for position, _, size, _ in bucket.spans:
                parameter, (_, begin, count, offset) = (
                    parameters[position],
                    own.get(position, (0, 0, 0, 0)),
                )
                if count < size:
                    self.spans[parameter.name] = range(begin, begin + count)
                if count:
                    place = range(offset, offset + count)
                    self._pairs[position] = parameter, _paddle.flat_view(bucket.tensor, place)
                if bucket.zero_group.nranks > 1:
                    is_expert = reducer.plan.marks[position].expert
                    self.shared.setdefault(is_expert, (bucket.zero_group, []))[1].append(parameter)
        self._is_own = np.array([each is not None for each in self._pairs], bool)

    def pairs(self, has_gradient: Mask, positions: slice) -> list[Any]:
        return list(
            compress(self._pairs[positions], (has_gradient & self._is_own)[positions].tobytes())
        )


def slice_anew(optimizer: Any, old: Slices | None, new: Slices) -> None:
    """Moves the state, one parameter at a time. Every rank must call it."""
    groups = {id(p): (p, group) for p, group in _paddle.stepped_parameters(optimizer)}

    def put(parameter: Tensor, fields: Fields) -> None:
        optimizer.state_spans.pop(parameter.name, None)
        if parameter.name in new.spans:
            optimizer.state_spans[parameter.name] = new.spans[parameter.name]
        _, group = groups.pop(id(parameter), (None, {}))
        _replace(optimizer, parameter, group, fields)

    for _, (ranks, parameters) in sorted(old.shared.items() if old else ()):
        own = [_describe(declared.optimizer_state(optimizer, each)) for each in parameters]
        on_ranks = zip(*collectives.all_gather_json(own, ranks), strict=True)
        for parameter, found in zip(parameters, on_ranks, strict=True):
            put(parameter, _gathered(optimizer, parameter, max(found, key=len), ranks))
    for parameter, _ in list(groups.values()):
        if parameter.name in new.spans:
            state = declared.optimizer_state(optimizer, parameter)
            put(parameter, {field: each.tensor for field, each in state.items()})


def read_state_dict(
    optimizer: Any, state_dict: Mapping[str, Any], is_whole: bool
) -> dict[str, Fields]:
    """By the parameter's name. It changes nothing, and raises if the state does not fit."""
    parameters = {each.name: each for each, _ in _paddle.stepped_parameters(optimizer)}
    found: dict[str, Fields] = {}
    for name, field, value in _paddle.entries_of_state_dict(optimizer, state_dict, State._fields):
        if name not in parameters:
            raise ValueError(
                f"The state_dict has '{name}', which is none of the optimizer's parameters. Paddle "
                "goes by the names that it gives them, so build the model as it was built then."
            )
        span = None if is_whole else declared.span_of(optimizer, parameters[name])
        size = math.prod(parameters[name].shape) if span is None else len(span)
        size = 1 if field in _paddle.scalar_state(optimizer) else size
        tensor = value if isinstance(value, Tensor) else paddle.to_tensor(value)
        if math.prod(tensor.shape) != size:
            raise ValueError(
                f"The state_dict's {field} of '{name_of(parameters[name])}' has the shape "
                f"{list(tensor.shape)}, where {size} elements belong. Load that of this model."
            )
        found.setdefault(name, {})[field] = tensor
    others = state_dict.keys() - {"master_weights", "LR_Scheduler", "slices"}
    if foreign := [str(key) for key in others if not _is_array(state_dict[key])]:
        problems = _checks.listing(unexpected=foreign)
        raise ValueError(f"This is not what an optimizer's state_dict() gives. {problems}")
    wanted = set() if isinstance(optimizer, paddle.optimizer.SGD) else set(_OF_ADAM)
    for parameter in parameters.values():
        fields, held = found.get(parameter.name, {}), _paddle.state_entries(optimizer, parameter)
        lacking = (held.keys() | (wanted if fields else set())) - fields.keys() - {"master"}
        if lacking:
            raise ValueError(
                f"The state_dict has no {min(lacking)} for '{name_of(parameter)}'. Load a whole "
                "one, or load it into a new optimizer."
            )
    return found


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def set_state(optimizer: Any, by_name: dict[str, Fields]) -> None:
    _paddle.take_pending_state(optimizer)
    for parameter, group in _paddle.stepped_parameters(optimizer):
        _replace(optimizer, parameter, group, by_name.get(parameter.name, {}))


def _replace(optimizer: Any, parameter: Tensor, group: ParamGroup, fields: Fields) -> None:
    """Each of `fields` is whole, or this rank's slice."""
    _paddle.drop_state(optimizer, parameter)
    if not fields or declared.span_of(optimizer, parameter) == range(0):
        return
    declared.create_state(optimizer, parameter, group)
    for field, (tensor, _, span) in declared.optimizer_state(optimizer, parameter).items():
        if (value := fields.get(field)) is not None:
            value = _paddle.on_device(_paddle.packed(value), _paddle.device_of(tensor))
            is_whole = span is not None and math.prod(value.shape) > len(span)
            ops.transfer(_paddle.flat_view(value, span) if span and is_whole else value, tensor)


def _describe(state: dict[str, declared.Piece]) -> dict[str, float | None]:
    """Single numbers travel in the description."""
    return {f: each.tensor.item() if each.axes == (None,) else None for f, each in state.items()}


def _gathered(optimizer: Any, parameter: Tensor, described: dict[str, Any], ranks: Group) -> Fields:
    state, size = declared.optimizer_state(optimizer, parameter), math.prod(parameter.shape)
    wide, fields = "float64" if parameter.dtype == paddle.float64 else "float32", {}
    for field, number in described.items():
        whole = paddle.full([size if number is None else 1], number or 0, wide)
        if number is None and field in state:
            own = _paddle.on_device(state[field].tensor, _paddle.device_of(whole))
            ops.transfer(own, _paddle.flat_view(whole, state[field].span or range(size)))
        fields[field] = collectives.all_reduce(whole, ranks) if number is None else whole
    return fields
