"""Makes optimizer parameter groups for mixture-of-experts models."""

from collections.abc import Iterable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.optimizers import ParamGroup
from paddle_moe._paddle.tensors import HALF_TYPES, is_float
from paddle_moe.layout.names import remember_names
from paddle_moe.layout.spec import spec_of

__all__ = ["create_param_groups", "split_params_into_different_groups_for_optimizer"]

_GATE_NAMES = ("gate", "router")
_MOE_WORDS = ("expert", "moe")


def split_params_into_different_groups_for_optimizer(
    param_groups: Mapping[str, Any] | Iterable[Mapping[str, Any]] | Iterable[Tensor],
) -> tuple[ParamGroup, ...]:
    """Splits optimizer parameter groups by their parameters' attributes, such as `is_expert`.

    Each group becomes these groups, in this order. They keep its options, and empty ones are left
    out.

    - One under the group's own name has the parameters that no other takes.
    - "fp32" has the float32 weights, if any weight is bf16 or fp16.
    - "norm" and "gate" have those with `is_norm` and `is_gate`, and add `sync_tp=True`.
    - One for each `group_name` of experts has those experts, of any dtype, and adds `moe=True`.

    A name that is taken gets the name of its source group in front, as in "no_decay.norm".

    Args:
        param_groups: One group, a list of groups, or a list of parameters.

    Returns:
        The new groups, each with a "name" of its own.

    Raises:
        TypeError: A group is not a dict, or a list is a set, whose order differs between ranks.
        ValueError: A group has no "params", or a parameter is in two groups.

    Examples:
        >>> dense, expert = (paddle.create_parameter([2], "float32") for _ in range(2))
        >>> expert.is_expert = True
        >>> group = {"name": "all", "params": [dense, expert], "weight_decay": 0.1}
        >>> pieces = split_params_into_different_groups_for_optimizer(group)
        >>> [(piece["name"], piece["weight_decay"]) for piece in pieces]
        [('all', 0.1), ('expert', 0.1)]
    """
    return _split(_read_groups(param_groups))


def create_param_groups(
    model: paddle.nn.Layer, weight_decay: float, *, exempt_norms_and_biases: bool = False
) -> tuple[ParamGroup, ...]:
    """Makes a model's optimizer parameter groups, with experts, routers and norm layers apart.

    It first sets two parameter attributes, which the clip and `sync_gradients` also read:

    - `is_norm`, in layers whose class name ends in `Norm`.
    - `is_gate`, in routers. A router is a layer named `router`. Beside experts, it may also be
      named `gate`, or have a class name that ends in `Gate` or `Router`.

    It then groups the parameters as `split_params_into_different_groups_for_optimizer` does. Frozen
    ones are included, so that they train once you unfreeze them.

    Args:
        model: The model.
        weight_decay: The groups' weight decay.
        exempt_norms_and_biases: Whether normalization layers and biases go into groups with no
            weight decay.

    Returns:
        The groups, which hold each floating-point parameter once.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `weight_decay` is negative.
    """
    _checks.instance("model", model, paddle.nn.Layer, "a paddle.nn.Layer")
    weight_decay = _checks.real("weight_decay", weight_decay)
    if not weight_decay >= 0:
        raise ValueError(f"weight_decay is {weight_decay}. It must be 0 or more.")
    _checks.flag("exempt_norms_and_biases", exempt_norms_and_biases)
    mark_norms_and_gates(model)
    remember_names(model)
    decayed: list[Tensor] = []
    exempt: list[Tensor] = []
    for name, parameter in model.named_parameters():
        if is_float(parameter):
            spec = spec_of(parameter)
            is_exempt = spec.norm or spec.bias or "bias" in name.rpartition(".")[2].split("_")
            (exempt if exempt_norms_and_biases and is_exempt else decayed).append(parameter)
    return split_params_into_different_groups_for_optimizer(
        [
            {"name": "default", "params": decayed, "weight_decay": weight_decay},
            {"name": "no_decay", "params": exempt, "weight_decay": 0.0},
        ]
    )


def mark_norms_and_gates(layer: paddle.nn.Layer) -> None:
    # By class name, so that every library's own RMSNorm is found. SpectralNorm is of weights.
    classes = [kind.__name__ for kind in type(layer).__mro__]
    if (
        any(name.rstrip("123D").endswith("Norm") for name in classes)
        and "SpectralNorm" not in classes
    ):
        for parameter in layer.parameters(include_sublayers=False):
            parameter.is_norm = True
    children = dict(layer.named_children())
    # A gated MLP may have a `gate` too. A router is one that stands beside experts.
    routes = any(word in name.lower() for name in [*children, classes[0]] for word in _MOE_WORDS)
    routes = routes or any(spec_of(parameter).expert for parameter in layer.parameters())
    for name, child in children.items():
        is_gate = type(child).__name__.lower().endswith(_GATE_NAMES) or name in _GATE_NAMES
        if is_gate and (routes or name == "router") and "expert" not in classes[0].lower():
            for parameter in child.parameters():
                if not spec_of(parameter).expert:
                    parameter.is_gate = True
        mark_norms_and_gates(child)


def _read_groups(param_groups: Any) -> list[ParamGroup]:
    """Copies of the groups, each with a name and a list of parameters."""
    if isinstance(param_groups, Mapping):
        param_groups = [param_groups]
    _require_order("param_groups", param_groups)
    listed = _checks.sequence("param_groups", param_groups, of="dicts, or one dict")
    if listed and all(isinstance(item, Tensor) for item in listed):
        listed = [{"params": listed}]
    groups = []
    first_group: dict[int, str] = {}
    for index, group in enumerate(listed):
        where = f"param_groups[{index}]"
        _checks.instance(where, group, Mapping, "a dict")
        if "params" not in group:
            raise ValueError(f"{where} has no 'params', only {list(group)}. Add its parameters.")
        name = str(group.get("name", "default" if len(listed) == 1 else f"group_{index}"))
        label = f"{where} ('{name}')"
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        _require_order(f"{where}['params']", given)
        parameters = _checks.sequence(f"{where}['params']", given, of="parameters")
        for position, parameter in enumerate(parameters):
            _checks.instance(f"{where}['params'][{position}]", parameter, Tensor, "a parameter")
            if (first := first_group.setdefault(id(parameter), label)) != label:
                raise ValueError(
                    f"Parameter '{parameter.name}' is in both {first} and {label}. Keep it in one."
                )
        groups.append(
            {**group, "name": name, "params": list({id(p): p for p in parameters}.values())}
        )
    return groups


def _require_order(name: str, value: object) -> None:
    if isinstance(value, set | frozenset):
        raise TypeError(f"{name} is a set, whose order differs between ranks. Use a list.")


def _split(groups: list[ParamGroup]) -> tuple[ParamGroup, ...]:
    mixed = any(p.dtype in HALF_TYPES for group in groups for p in group["params"])
    reserved = {group["name"] for group in groups}
    result: dict[str, ParamGroup] = {}
    for group in groups:
        pieces: dict[tuple[int, str], ParamGroup] = {}
        for parameter in group["params"]:
            order, name, flags = _piece_of(parameter, group["name"], mixed)
            pieces.setdefault((order, name), {**group, **flags, "params": []})["params"].append(
                parameter
            )
        for (order, name), piece in sorted(pieces.items()):
            if order > 0 and (name in result or name in reserved) and name != group["name"]:
                name = f"{group['name']}.{name}"
            unique, number = name, 1
            while unique in result:
                number += 1
                unique = f"{name}.{number}"
            result[unique] = {**piece, "name": unique}
    return tuple(result.values())


def _piece_of(parameter: Tensor, own_name: str, mixed: bool) -> tuple[int, str, dict[str, bool]]:
    spec = spec_of(parameter)
    if spec.expert:
        return 4, spec.expert_group, {"moe": True}
    if spec.gate or spec.norm:
        return 3 if spec.gate else 2, "gate" if spec.gate else "norm", {"sync_tp": True}
    if mixed and parameter.dtype == paddle.float32:
        return 1, "fp32", {}
    return 0, own_name, {}
