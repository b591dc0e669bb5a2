"""Gives a scheduler that has been loaded the rate that its present arguments call for.

Paddle saves the last rate beside the step, and would use it for one more step, or for ever.
"""

import math
from typing import Any

from paddle.optimizer import lr

from paddle_moe._paddle.declarations import nested


def follow_arguments(scheduler: Any, has_changed: bool, saved_base: Any) -> None:
    """A function among its arguments may be another, even where nothing seems changed."""
    parts = nested(scheduler, lr.LRScheduler, "").values()
    if not has_changed and not all(type(e).get_lr.__module__ == lr.__name__ for e in parts):
        return
    step, saved = scheduler.last_epoch, scheduler.last_lr
    if isinstance(scheduler, lr.ReduceOnPlateau):
        if has_changed and isinstance(saved_base, float) and saved_base:
            scheduler.last_lr = max(saved * scheduler.base_lr / saved_base, scheduler.min_lr)
        return
    if has_changed and isinstance(scheduler, lr.CosineAnnealingWarmRestarts):
        scheduler.step(step)
        return
    before = [each.last_lr for each in parts]
    for each in parts:
        each.last_lr = math.nan  # which shows whether a rate follows from the one before
    scheduler.last_lr = scheduler.get_lr()
    is_recursive = math.isnan(scheduler.last_lr)
    for each, rate in zip(parts, before, strict=True):
        if math.isnan(each.last_lr):
            each.last_lr = each.base_lr if has_changed else rate
    if is_recursive and has_changed:
        for scheduler.last_epoch in range(step + 1):
            scheduler.last_lr = scheduler.get_lr()
