"""The way of a static (PIR) program: an update as a registered op."""

from typing import Any

import paddle

from paddle_moe import _paddle, ops
from paddle_moe._paddle import ParamGroup
from paddle_moe.optimizer import state
from paddle_moe.optimizer.method import Method


def fits(optimizer: Any, parameter: Any, gradient: Any, group: ParamGroup) -> bool:
    """Whether Paddle can run a custom op on these in place. If not, its own op serves."""
    if not _paddle.is_static_value(parameter) or gradient.is_selected_row_type():
        return False
    settings = (_paddle.option(optimizer, group, name) for name in ("beta1", "beta2", "epsilon"))
    if any(map(_paddle.is_static_value, settings)):  # they are attributes of our op
        return False
    arrays = [parameter, *(each for each in state.of(optimizer, parameter)[:4] if each is not None)]
    mappings = {tuple(each.dist_attr().dims_mapping) for each in arrays if each.is_dist()}
    # It takes a 0-d input for a missing one, and would update a resharded copy.
    return parameter.ndim > 0 and len(mappings) <= 1


def check_stock_op(optimizer: Any, parameter: Any) -> None:
    if state.rate_ratio(optimizer, parameter) != 1 and _paddle.current_device() == _paddle.HOST:
        raise NotImplementedError(
            f"Parameter '{parameter.name}' needs Paddle's own op in this program, which has no "
            "lr_ratio on the CPU. Give it a ratio of 1."
        )


def append_update(
    optimizer: Any, method: Method, parameter: Any, gradient: Any, group: ParamGroup
) -> None:
    rate = _paddle.rate_in_program(optimizer, parameter, gradient)
    if (ratio := state.rate_ratio(optimizer, parameter)) != 1:
        rate = rate * ratio
    flag = _paddle.skip_flag(optimizer)
    flag = flag if _paddle.is_static_value(flag) else paddle.full([1], bool(flag), "bool")
    decay, *rest = method.settings(optimizer, group)
    decay = decay if state.decays(optimizer, parameter) else 0.0
    own = state.of(optimizer, parameter)
    ops.update_in_program(method.op_name, parameter, gradient, rate, own, flag, (*rest, decay))
