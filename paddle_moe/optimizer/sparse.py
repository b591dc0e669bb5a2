"""Sparse gradients, which go to Paddle's kernels."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.optimizers import ParamGroup, run_stock_update
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.job import Job
from paddle_moe.optimizer.state import State


def require_steppable(job: Job, state: State, group: ParamGroup, parameter: Tensor) -> None:
    if state.rule.is_dithered and job.option(group)("lazy_mode"):
        raise NotImplementedError(
            f"Parameter '{spec_of(parameter).name}' has a sparse gradient, and lazy_mode needs "
            "float32 moments. Leave out lazy_mode, or compact_state and use_lowprecision_moment."
        )
    is_regularized = job.optimizer.regularization is not None
    is_adam = not isinstance(job.optimizer, paddle.optimizer.SGD)
    if is_adam and (is_regularized or job.rate_ratio(parameter) != 1):
        option = "weight_decay" if is_regularized else "lr_ratio"
        raise RuntimeError(
            f"Parameter '{spec_of(parameter).name}' has a sparse gradient, for which Paddle's Adam "
            f"has no {option}. Leave out {option}, or use sparse=False."
        )


def stays_sparse(job: Job, state: State, group: ParamGroup) -> bool:
    """Whether Paddle's kernel can step it. Its AdamW misreads such a gradient as a dense one."""
    is_adamw = isinstance(job.optimizer, paddle.optimizer.AdamW)
    return not state.rule.is_dithered and (not is_adamw or bool(job.option(group)("lazy_mode")))


def update(job: Job, state: State, group: ParamGroup, parameter: Tensor, *hook: Any) -> None:
    """Steps a sparse gradient. `hook` has the arguments of Paddle's `_append_optimize_op`."""
    state.before_saving(parameter, group)
    how = job.treatment(parameter, fields := state.of(parameter), regularizes=False)
    if decay := how.decays * state.rule.kernel_settings(job.option(group)).decay:
        weights = [each for each in (parameter, fields.get("master")) if each is not None]
        ops.scale_(weights, 1 - job.rate * how.rate_scale * decay)
    is_sgd = isinstance(job.optimizer, paddle.optimizer.SGD)
    kind = paddle.optimizer.SGD if is_sgd else paddle.optimizer.Adam
    run_stock_update(kind, job.optimizer, *hook)
