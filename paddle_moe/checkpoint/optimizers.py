"""Finds optimizers' accumulators and master weights, which are sharded like their parameters."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.declarations import (
    arguments_of,
    copies_of_weight,
    has_own,
    members,
    stock_class,
)
from paddle_moe._paddle.fleet import fleet_keeps_gradients_in_buffers, slices_of
from paddle_moe._paddle.optimizers import (
    Optimizer,
    ParamGroup,
    ShowsTables,
    has_accumulators,
    is_known_wrapper,
    optimizers_inside,
    pending_state,
    stepped_parameters,
    take_pending_state,
)
from paddle_moe._paddle.tensors import is_freed
from paddle_moe.checkpoint.weights import ModelTensor
from paddle_moe.files import tensor_files
from paddle_moe.interop import notices
from paddle_moe.interop.optimizer_state import OptimizerState, SplitState, state_of
from paddle_moe.layout.shard import Shard, boxes_of_span
from paddle_moe.layout.spec import name_of
from paddle_moe.layout.state_tensor import CompactMasterView, reset_overwritten_master

_COUNTER = re.compile(r"_\d+$")  # which Paddle puts behind a name


class LocalTensor(NamedTuple):
    """Locates this rank's shard or ZeRO partition of a weight or an accumulator in the whole."""

    tensor: Tensor
    shard: Shard
    is_by_expert: bool = False  # whether its first axis is the weight's
    span: range | None = None  # under ZeRO, the elements that it has of a tensor of `shape`
    shape: Sequence[int] = ()
    compact: CompactMasterView | None = None

    def parts(self) -> Iterator[tuple[Shard, list[int]]]:
        """A tensor's blocks, with their local shapes. It is those, flattened, end to end."""
        if self.span is None:
            yield self.shard, list(self.tensor.shape)
        for box in boxes_of_span(self.shape, self.span or range(0)):
            yield self.shard.within(box), [axis.stop - axis.start for axis in box]


@dataclass
class OptimizerView:
    """Presents one optimizer's state to a checkpoint, by the weights that it steps."""

    label: str
    optimizer: Optimizer
    stepped: list[tuple[ModelTensor, ParamGroup]]
    kept: OptimizerState

    @property
    def kind(self) -> str:
        """The name of its update rule or Paddle class. For a user's rule, of its own class."""
        paddles = stock_class(self.optimizer) or type(self.optimizer)
        if not isinstance(self.optimizer, ShowsTables):
            return paddles.__name__
        own = type(self.optimizer) if paddles is Optimizer else paddles
        return self.optimizer.rule_state.rule.name or own.__name__

    def describe(self) -> dict[str, Any]:
        has_maximum = arguments_of(self.optimizer).get("amsgrad")
        return {"type": self.kind, "amsgrad": bool(has_maximum)}

    def state(self, weight: ModelTensor) -> dict[str, LocalTensor]:
        pieces = self.kept.tensors(weight.tensor)
        state = {}
        for field, (tensor, axes, span, compact) in pieces.items():
            shape = tensor.shape if span is None else weight.tensor.shape
            state[field] = LocalTensor(
                tensor, weight.shard.along(axes, shape), axes[:1] == (0,), span, shape, compact
            )
        return state

    def steps_a_part_of(self, weight: ModelTensor) -> bool:
        return self.kept.spans.get(weight.tensor.name) != range(0)

    def create_pending_state(self) -> None:
        """Makes the state that `set_state_dict` has left for the first step."""
        pending = {
            _COUNTER.sub("", name): value
            for name, value in take_pending_state(self.optimizer).items()
            if isinstance(value, Tensor | np.ndarray)
        }
        if not pending:
            return
        without = []
        for weight, group in self.stepped:
            had = self.state(weight).keys() - {"master"}
            self.kept.create(weight.tensor, group)
            tensors = [held.tensor for f, held in self.state(weight).items() if f != "master"]
            values = [pending.pop(_COUNTER.sub("", each.name), None) for each in tensors]
            if had:
                continue
            if any(value is None for value in values):
                self.kept.drop(weight.tensor)
                without += [] if weight.tensor.stop_gradient else [weight.name]
                continue
            for tensor, value in zip(tensors, values, strict=True):
                tensor.set_value(value)
        if pending and without:
            raise ValueError(
                f"The optimizer's set_state_dict was given '{next(iter(pending))}', which is of "
                f"none of its parameters, and nothing for '{without[0]}'. Paddle goes by the names "
                "that it gives parameters, so build the model as it was built then."
            )


def parts_of(optimizer: Any) -> list[Any]:
    """The optimizer and all that it wraps, with the innermost first."""
    parts = optimizers_inside(optimizer)
    _checks.instance("optimizer", parts[0], paddle.optimizer.Optimizer, "a Paddle optimizer")
    for each in parts:
        kind = type(each).__name__
        if getattr(stock_class(each), "__name__", "") == "LBFGS":
            raise TypeError(
                f"The state of {kind} is not shaped like the weights, so it cannot move between "
                "layouts. Leave it out, and save it with paddle.save."
            )
        declares = has_accumulators(each) or has_own(each, "state_dict")
        if not declares and not is_known_wrapper(each):
            raise TypeError(
                f"{kind} wraps an optimizer, and does not say what it keeps itself. Give it "
                "state_dict and set_state_dict, or pass the optimizer inside it."
            )
    return parts


def require_declared_state(parts: list[Any]) -> None:
    """Raises for a user's wrapper whose attributes may be state, if it has no `state_dict`."""
    own = (each for each in parts[1:] if not type(each).__module__.startswith("paddle"))
    numbers = [
        f"{type(each).__name__}.{name}"
        for each in own
        if not has_own(each, "state_dict")
        for name, value in members(each)
        if type(value) in (int, float) or isinstance(value, Tensor)
        if not (name.startswith("_") and isinstance(each, paddle.optimizer.Optimizer))
        if not name.startswith(("_parameter_list.", "_param_groups."))
    ]
    if numbers:
        raise TypeError(
            f"The checkpoint would lack {', '.join(numbers[:10])}. Give the class state_dict and "
            "set_state_dict, with whatever changes during a run."
        )


def views_of(parts: list[Any], weights: list[ModelTensor]) -> Iterator[OptimizerView]:
    by_id = {id(each.tensor): each for each in weights}
    partitions = [each for part in parts for each in slices_of(part)]
    for each in filter(lambda each: each.span, partitions):
        each.fill()
    for index, optimizer in enumerate(filter(has_accumulators, parts)):
        notices.deliver(optimizer)
        stepped, kept, listed = {}, state_of(optimizer), stepped_parameters(optimizer)
        if partitions:
            kept, listed = SplitState(kept, partitions), [(each.whole, {}) for each in partitions]
        for parameter, group in listed:
            if id(parameter) not in by_id:
                raise ValueError(
                    f"The optimizer steps '{name_of(parameter)}', which is not in the model's "
                    "state_dict. Pass the layer that holds it, and what "
                    "fleet.distributed_optimizer has returned. Turn off fleet's tensor_fusion."
                )
            stepped[id(parameter)] = by_id[id(parameter)], group
        yield OptimizerView(
            f"optimizer{index + 1 if index else ''}", optimizer, list(stepped.values()), kept
        )


def reset_master_weights(loaded: list[Tensor], but_in: list[Optimizer]) -> None:
    """Updates other optimizers' master and slow weights, which would otherwise undo a load."""
    notices.post("loaded", loaded, _reset_copies_of_weight, known_to=but_in)
    if fleet_keeps_gradients_in_buffers():
        notices.post_for_every_tensor(
            "loaded", partial(_reset_copies_of_weight, only_masters=True), but_in
        )


def _reset_copies_of_weight(
    optimizer: Optimizer, parameter: Tensor, only_masters: bool = False
) -> None:
    if not has_accumulators(optimizer) or isinstance(optimizer, ShowsTables):
        return  # ours notice by themselves that a parameter was overwritten
    state = state_of(optimizer).tensors(parameter)
    for field in filter(state.__contains__, copies_of_weight(optimizer)):
        if field == "master" and not is_freed(parameter):
            reset_overwritten_master(state[field].tensor, parameter.detach())
        # With pending state, it has been given its own since.
        elif field != "master" and not only_masters and not pending_state(optimizer):
            tensor_files.assign(state[field].tensor, tensor_files.view(parameter))
