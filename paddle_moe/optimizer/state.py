"""Reads a Paddle optimizer's settings, and keeps its state where Paddle keeps it.

That is what lets `state_dict` go both ways.
"""

from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.regularizer import L1Decay, L2Decay

from paddle_moe import _checks, _paddle
from paddle_moe.parallel import marks

Group = dict[str, Any]  # empty for an optimizer without groups


class State(NamedTuple):
    """In the order that the extension reads."""

    master: Tensor | None = None
    moment1: Tensor | None = None
    moment2: Tensor | None = None
    moment2_max: Tensor | None = None
    beta1_pow_acc: Tensor | None = None
    beta2_pow_acc: Tensor | None = None


class Recipe(NamedTuple):
    """How to update one parameter. The extension keeps it until the parameter changes."""

    state: State
    watched: object  # a dict whose changes outdate this
    rate_scale: float
    l1: float
    l2: float
    decays: bool
    clipped: bool


def is_adam(optimizer: Any) -> bool:
    return isinstance(optimizer, paddle.optimizer.Adam | paddle.optimizer.AdamW)


def has_amsgrad(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_amsgrad", False))


def settings_of(optimizer: Any, group: Group) -> tuple[float, float, float, float]:
    """Decoupled decay, beta1, beta2 and epsilon."""
    if not is_adam(optimizer):
        return 0.0, 0.0, 0.0, 0.0

    def option(name: str) -> float:
        if not group:
            return _checks.real(name, getattr(optimizer, f"_{name}"))
        return _checks.real(name, group[name] if name in group else optimizer._default_dict[name])

    decay = option("weight_decay") if isinstance(optimizer, paddle.optimizer.AdamW) else 0.0
    return decay, option("beta1"), option("beta2"), option("epsilon")


def functions_of(optimizer: Any) -> tuple[Any, ...]:
    """What recipes depend on, besides the parameter and the state."""
    names = ("regularization", "_lr_ratio", "_apply_decay_param_fun")
    return tuple(getattr(optimizer, name, None) for name in names)


def containers_of(optimizer: Any) -> list[dict[str, Tensor]]:
    return [optimizer._master_weights, *optimizer._accumulators.values()]


def of(optimizer: Any, parameter: Tensor) -> State:
    slots = _paddle.state_slots(optimizer, parameter)
    return State(**{field: held[key] for field, (held, key) in slots.items()})


def replace(optimizer: Any, parameter: Tensor, field: str, tensor: Tensor) -> None:
    held, key = _paddle.state_slots(optimizer, parameter)[field]
    tensor.name = held[key].name
    held[key] = tensor


def on_device_of(optimizer: Any, parameter: Tensor) -> State:
    """Paddle keeps the beta powers on the host, where a GPU could not hold them still."""
    for field, tensor in of(optimizer, parameter)._asdict().items():
        if tensor is None or tensor.is_dist() or tensor.place.is_gpu_place():
            continue
        if parameter.place.is_gpu_place():
            replace(optimizer, parameter, field, tensor.cuda(parameter.place.gpu_device_id()))
    return of(optimizer, parameter)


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
    lr_ratio = getattr(optimizer, "_lr_ratio", None)
    return 1.0 if lr_ratio is None else _checks.real("lr_ratio", lr_ratio(parameter))


def decays(optimizer: Any, parameter: Tensor) -> bool:
    chooses = getattr(optimizer, "_apply_decay_param_fun", None)
    return chooses is None or bool(chooses(parameter.name))


def recipe_for(optimizer: Any, parameter: Tensor, state: State, regularizer: Any) -> Recipe:
    own_rate = _own_rate(parameter)
    if isinstance(own_rate, Tensor):  # which Paddle takes for the rate itself, not a multiple
        own_rate = own_rate.item() / (optimizer.get_lr() or 1.0)
    return Recipe(
        state,
        watched=getattr(parameter, "optimize_attr", None),
        rate_scale=float(own_rate) * rate_ratio(optimizer, parameter),
        l1=float(regularizer._coeff) if isinstance(regularizer, L1Decay) else 0.0,
        l2=float(regularizer._coeff) if isinstance(regularizer, L2Decay) else 0.0,
        decays=decays(optimizer, parameter),
        clipped=marks.read(parameter).clipped,
    )
