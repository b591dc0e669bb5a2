"""Values of static (PIR) programs."""

from typing import Any

import numpy
import paddle


def is_static_value(value: object) -> bool:
    return not paddle.in_dynamic_mode() and isinstance(value, paddle.pir.Value)


def new_persistable(name: str, fill: float, like: Any) -> tuple[Any, str]:
    """A value of a static program that lasts from run to run, and its name in the scope."""
    name = paddle.utils.unique_name.generate(name)
    options = {"initializer": paddle.nn.initializer.Constant(fill), "dist_attr": like.dist_attr()}
    return paddle.pir.core.create_persistable_value(like.dtype, like.shape, name, **options), name


def read_persistable(name: str) -> float | None:
    variable = paddle.static.global_scope().find_var(name)
    if variable is None or not variable.get_tensor()._is_initialized():
        return None
    return float(numpy.array(variable.get_tensor()).item())
