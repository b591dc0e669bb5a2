"""Makes the StepContext at the entry of a call, and starts the listeners that it relies on."""

from paddle_moe._paddle.callers import find_callers
from paddle_moe._paddle.optimizers import Optimizer
from paddle_moe.clip.context import StepContext
from paddle_moe.interop import auto_parallel, data_parallel, paddle_optimizers, paddle_reducers
from paddle_moe.interop.paddle_reducers import ReducerChecks
from paddle_moe.layout import layout


def clip_context() -> StepContext:
    """The context of a clip that the user, or one of Paddle's optimizers, has called."""
    callers = find_callers()
    if callers.pipeline is not None:
        paddle_reducers.mark_ties_once(callers.pipeline)
    optimizer = callers.optimizer
    in_whole_step = optimizer is not None and callers.in_whole_step
    return StepContext(callers, ReducerChecks, optimizer, callers.group_clip, in_whole_step)


def optimizer_context(optimizer: Optimizer, has_all_groups: bool) -> StepContext:
    """The context of one of our optimizers, which steps all groups or the one it was handed."""
    callers = clip_context().callers
    in_whole_step = has_all_groups or callers.in_whole_step
    return StepContext(callers, ReducerChecks, optimizer, None, in_whole_step, has_all_groups)


def watch_paddle() -> None:
    """Starts to learn of DataParallel, auto-parallel, fleet's pipelines and `set_lr`."""
    auto_parallel.watch()
    data_parallel.watch()
    paddle_reducers.watch_pipelines()
    paddle_optimizers.watch_rates()


layout.on_creation += [watch_paddle, paddle_optimizers.watch_steps]
