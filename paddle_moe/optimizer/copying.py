"""Renames an optimizer's state after a deep copy, which gives each parameter a new name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle_moe._paddle.optimizers import set_option, stepped_parameters
from paddle_moe.clip.base import clips_inside
from paddle_moe.layout.spec import copy_attributes
from paddle_moe.optimizer.state import State
from paddle_moe.optimizer.step_inputs import StepInputs


@dataclass(eq=False)
class _PinnedAnswers:
    """Wraps a user's function, so that it answers for the copies as for the originals."""

    function: Callable[[Any], Any]
    by_name: dict[str, Any]

    def __call__(self, asked: Any) -> Any:
        name = getattr(asked, "name", asked)
        return self.by_name[name] if name in self.by_name else self.function(asked)


def follow_new_names(original: StepInputs, twin: StepInputs, state: State) -> None:
    """Moves the twin's `state` to the new names of its parameters."""
    both = zip(*(stepped_parameters(j.optimizer) for j in (original, twin)), strict=True)
    pairs = [(old, new) for (old, _), (new, _) in both if old.name != new.name]
    for old, new in pairs:
        state.rename(old.name, new.name)
        copy_attributes(new, old)
    for clip in (each for outer in twin.by_clip for each in clips_inside(outer)):
        if (history := clip.grad_norm.rules.history) is not None:
            history.rename({old.name: new.name for old, new in pairs})
    _keep_answers(original, twin, "lr_ratio", pairs)
    _keep_answers(original, twin, "apply_decay_param_fun", [(a.name, b.name) for a, b in pairs])


def _keep_answers(
    original: StepInputs, twin: StepInputs, option: str, pairs: list[tuple[Any, Any]]
) -> None:
    before, now = (each.option({})(option) for each in (original, twin))
    if before is None:
        return
    differing = {
        getattr(new, "name", new): answer
        for old, new in pairs
        if (answer := _answer(before, old)) is not _UNKNOWN and answer != _answer(now, new)
    }
    if differing:
        set_option(twin.optimizer, option, _PinnedAnswers(now, differing))


_UNKNOWN = object()


def _answer(function: Callable[[Any], Any], asked: Any) -> Any:
    try:
        return function(asked)
    except (LookupError, ValueError):  # it has looked the name up
        return _UNKNOWN
