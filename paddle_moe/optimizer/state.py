"""Reads a Paddle optimizer's settings, and keeps its state where Paddle keeps it.

That is what lets `state_dict` go both ways.
"""

from typing import Any, NamedTuple

from paddle import Tensor
from paddle.regularizer import L1Decay, L2Decay

from paddle_moe import _checks, _paddle
from paddle_moe._paddle import ParamGroup
from paddle_moe.interop import declared
from paddle_moe.layout import marks


class State(NamedTuple):
    """In the order that the extension reads."""

    master: Tensor | None = None
    moment1: Tensor | None = None
    moment2: Tensor | None = None
    moment2_max: Tensor | None = None
    beta1_pow_acc: Tensor | None = None
    beta2_pow_acc: Tensor | None = None


class UpdateOptions(NamedTuple):
    """How to update one parameter. The extension keeps it until the parameter changes."""

    state: State
    watched: object  # a dict whose changes outdate this
    rate_scale: float
    l1: float
    l2: float
    decays: bool
    clipped: bool
    weight_leads: bool  # whether a weight that was set by hand outweighs its master
    begin: int  # of the weight's elements that the state is for; with `end`, 0 for all
    end: int


def unpack(param_and_grad: Any) -> tuple[ParamGroup, Tensor, Tensor]:
    """What Paddle hands to its per-tensor hook."""
    group = param_and_grad if isinstance(param_and_grad, dict) else {}
    parameter, gradient = group["params"] if group else param_and_grad
    return group, parameter, gradient


def functions_of(optimizer: Any) -> tuple[Any, ...]:
    """What UpdateOptions depend on, besides the parameter and the state."""
    names = ("lr_ratio", "apply_decay_param_fun", "multi_precision")
    options = (_paddle.option(optimizer, {}, name) for name in names)
    return optimizer.regularization, optimizer.emptied, *options


def of(optimizer: Any, parameter: Tensor) -> State:
    slots = _paddle.state_entries(optimizer, parameter)
    return State(**{field: held[key] for field, (held, key) in slots.items()})


def replace(optimizer: Any, parameter: Tensor, field: str, tensor: Tensor) -> None:
    held, key = _paddle.state_entries(optimizer, parameter)[field]
    tensor.name = held[key].name
    held[key] = tensor


def regularizer_of(optimizer: Any, parameter: Tensor) -> Any:
    own = getattr(parameter, "regularizer", None)
    return optimizer.regularization if own is None else own


def has_fused_form(optimizer: Any, parameter: Tensor) -> bool:
    regularizer = regularizer_of(optimizer, parameter)
    known = regularizer is None or type(regularizer) in (L1Decay, L2Decay)
    return known and not parameter.is_dist() and not isinstance(_own_rate(parameter), Tensor)


def _own_rate(parameter: Tensor) -> Any:
    return (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0)


def rate_ratio(optimizer: Any, parameter: Tensor) -> float:
    lr_ratio = _paddle.option(optimizer, {}, "lr_ratio")
    return 1.0 if lr_ratio is None else _checks.real("lr_ratio", lr_ratio(parameter))


def decays(optimizer: Any, parameter: Tensor) -> bool:
    chooses = _paddle.option(optimizer, {}, "apply_decay_param_fun")
    return chooses is None or bool(chooses(parameter.name))


def options_for(optimizer: Any, parameter: Tensor, state: State, regularizer: Any) -> UpdateOptions:
    own_rate, span = _own_rate(parameter), declared.span_of(optimizer, parameter)
    if isinstance(own_rate, Tensor):  # which Paddle takes for the rate itself, not a multiple
        own_rate = own_rate.item() / (optimizer.get_lr() or 1.0)
    return UpdateOptions(
        state,
        watched=getattr(parameter, "optimize_attr", None),
        rate_scale=float(own_rate) * rate_ratio(optimizer, parameter),
        l1=_paddle.coefficient_of(regularizer) if isinstance(regularizer, L1Decay) else 0.0,
        l2=_paddle.coefficient_of(regularizer) if isinstance(regularizer, L2Decay) else 0.0,
        decays=decays(optimizer, parameter),
        clipped=marks.read(parameter).clipped,
        weight_leads=parameter.name not in optimizer.emptied,
        begin=0 if span is None else span.start,
        end=0 if span is None else span.stop,
    )
