"""Reads the `parameters` argument of the public functions."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _checks


def named(parameters: Any) -> list[tuple[str, Tensor]]:
    """From a layer, or parameters with or without names. A tied parameter comes once."""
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
        found.setdefault(id(parameter), (str(name or parameter.name), parameter))
    return list(found.values())
