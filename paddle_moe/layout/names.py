"""Reads the `parameters` argument of the public functions, and keeps the names that it gives."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _checks


def named(parameters: Any) -> list[tuple[str, Tensor]]:
    """The names and parameters of a layer or a collection. A tied parameter comes once."""
    if isinstance(parameters, paddle.nn.Layer):
        parameters = parameters.named_parameters()
    elif isinstance(parameters, Mapping):
        parameters = parameters.items()
    found: dict[int, tuple[str, Tensor]] = {}
    for index, item in enumerate(_checks.sequence("parameters", parameters, of="parameters")):
        is_named = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
        name, parameter = item if is_named else (None, item)
        _checks.instance(f"parameters[{index}]", parameter, Tensor, "a parameter")
        _checks.has_storage(f"Parameter '{name or parameter.name}'", parameter)
        if name is not None and id(parameter) not in found:
            _remember_name(parameter, name)
        found.setdefault(id(parameter), (str(name or parameter.name), parameter))
    return list(found.values())


def remember_names(model: paddle.nn.Layer) -> None:
    """Keeps the model's names for messages: 'h.3.mlp.experts.w1', and not 'experts_1.w_0'."""
    for name, parameter in model.named_parameters():
        _remember_name(parameter, name)


def name_of(parameter: Any) -> str:
    return str(getattr(parameter, "name_in_model", None) or getattr(parameter, "name", "?"))


def _remember_name(parameter: Tensor, name: str) -> None:
    # The name in a whole model ends in the name in a part of it, and says more.
    if not f".{getattr(parameter, 'name_in_model', '')}".endswith(f".{name}"):
        parameter.name_in_model = name
