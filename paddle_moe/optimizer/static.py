"""The way of a static (PIR) program: an update as a registered op."""

from typing import Any

import paddle

from paddle_moe import ops
from paddle_moe._paddle.optimizers import ParamGroup, rate_in_program, skip_flag
from paddle_moe._paddle.runtime import HOST, current_device
from paddle_moe._paddle.static import is_static_value
from paddle_moe._paddle.tensors import dtype_name
from paddle_moe.optimizer.job import KERNEL_FIELDS, Job
from paddle_moe.optimizer.state import State


def append_update(job: Job, state: State, group: ParamGroup, parameter: Any, gradient: Any) -> bool:
    """Returns False where Paddle cannot run a custom op in place, so that its own must serve."""
    own, ratio = list(map(state.of(parameter).get, KERNEL_FIELDS)), job.rate_ratio(parameter)
    if not state.rule.op_name or not _fits(job, group, [parameter, *own[:4]], gradient):
        if state.rule.is_dithered and own[1] is not None and dtype_name(own[1]) == "bfloat16":
            raise NotImplementedError(
                f"Parameter '{parameter.name}' needs Paddle's own op in this program, under which "
                "a bfloat16 moment cannot fall. Leave out use_lowprecision_moment."
            )
        if ratio != 1 and current_device() == HOST:
            raise NotImplementedError(
                f"Parameter '{parameter.name}' needs Paddle's own op in this program, which has no "
                "lr_ratio on the CPU. Give it a ratio of 1."
            )
        return False
    rate = rate_in_program(job.optimizer, parameter, gradient)
    flag = skip_flag(job.optimizer)
    flag = flag if is_static_value(flag) else paddle.full([1], bool(flag), "bool")
    decay, *rest = state.rule.kernel_settings(job.option(group))
    inputs = parameter, gradient, rate if ratio == 1 else rate * ratio, own, flag
    ops.update_in_program(state.rule.op_name, *inputs, (*rest, decay * job.decays(parameter)))
    return True


def _fits(job: Job, group: ParamGroup, arrays: list[Any], gradient: Any) -> bool:
    if not is_static_value(arrays[0]) or gradient.is_selected_row_type():
        return False
    if any(is_static_value(job.option(group)(n)) for n in ("beta1", "beta2", "epsilon")):
        return False  # they are attributes of our op
    distributed = (each for each in arrays if each is not None and each.is_dist())
    mappings = {tuple(each.dist_attr().dims_mapping) for each in distributed}
    # It takes a 0-d input for a missing one, and would update a resharded copy.
    return arrays[0].ndim > 0 and len(mappings) <= 1
