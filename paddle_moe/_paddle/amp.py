"""Reads and suspends Paddle's automatic mixed precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle
from paddle.amp.auto_cast import amp_global_state
from paddle.base import core, framework

# Eager mode and programs share their settings from Paddle 3 on.
_settings = getattr(core, "_get_amp_attrs", framework._dygraph_tracer)


def is_auto_casting() -> bool:
    return getattr(_settings(), "_amp_level", core.AmpLevel.O0) != core.AmpLevel.O0


@contextmanager
def without_auto_cast() -> Iterator[None]:
    """A context in which operators keep the types that they are given.

    `auto_cast(enable=False)` would also leave Paddle's global `amp_dtype` changed, by which a
    GradScaler decides whether to act.
    """
    if not is_auto_casting():
        yield
        return
    settings = _settings()
    level, settings._amp_level = settings._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        settings._amp_level = level


def with_master_grad() -> list[paddle.Tensor]:
    """The live list of the parameters that `amp.decorate` was given with `master_grad=True`."""
    state = amp_global_state()
    return state.model_parameters if state.use_master_grad else []


def widen_gradients(parameters: list[paddle.Tensor]) -> None:
    """What `master_grad=True` does at the end of a backward."""
    core.eager.set_master_grads(parameters)
