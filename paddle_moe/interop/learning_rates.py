"""Remembers the learning rate that an optimizer began with, which `set_lr` overwrites."""

from functools import cache

from paddle_moe._paddle.optimizers import Optimizer, has_stepped, scheduler_of
from paddle_moe._paddle.patches import before_setting_rate
from paddle_moe._run_settings import InitialValues


@cache
def watch() -> None:
    before_setting_rate(_note)


def initial_rates(optimizer: Optimizer) -> InitialValues:
    if "initial_rates" not in vars(optimizer):
        # Paddle's set_lr leaves no trace, so one that came before our first call is not seen.
        is_certain = watch.cache_info().currsize > 0 or not has_stepped(optimizer)
        vars(optimizer)["initial_rates"] = InitialValues(float(optimizer.get_lr()), is_certain)
    return vars(optimizer)["initial_rates"]


def _note(optimizer: Optimizer, value: object) -> None:
    if scheduler_of(optimizer) is None and isinstance(value, int | float):
        initial_rates(optimizer).note(float(value), has_stepped(optimizer))
