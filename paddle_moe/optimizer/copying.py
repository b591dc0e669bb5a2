"""A deep copy gives each parameter a new name, and Paddle's optimizers go by names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle_moe._paddle.optimizers import set_option, stepped_parameters
from paddle_moe.clip import attachment
from paddle_moe.interop import marks
from paddle_moe.optimizer.job import Job
from paddle_moe.optimizer.state import State


@dataclass(eq=False)
class _AsBefore:
    """A function of the user's, with its answers for the originals where the copies get others."""

    function: Callable[[Any], Any]
    by_name: dict[str, Any]

    def __call__(self, asked: Any) -> Any:
        name = getattr(asked, "name", asked)
        return self.by_name[name] if name in self.by_name else self.function(asked)


def follow_new_names(original: Job, twin: Job, state: State) -> None:
    """Moves the twin's `state` to the new names of its parameters."""
    both = zip(*(stepped_parameters(j.optimizer) for j in (original, twin)), strict=True)
    pairs = [(old, new) for (old, _), (new, _) in both if old.name != new.name]
    for old, new in pairs:
        state.rename(old.name, new.name)
        marks.copy_to(new, old)
    for clip in (each for outer in twin.by_clip() for each in attachment.clips_inside(outer)):
        if (history := clip.judge.rules.history) is not None:
            history.rename({old.name: new.name for old, new in pairs})
    _keep_answers(original, twin, "lr_ratio", pairs)
    _keep_answers(original, twin, "apply_decay_param_fun", [(a.name, b.name) for a, b in pairs])


def _keep_answers(original: Job, twin: Job, option: str, pairs: list[tuple[Any, Any]]) -> None:
    before, now = (each.option({})(option) for each in (original, twin))
    if before is None:
        return
    differing = {
        getattr(new, "name", new): answer
        for old, new in pairs
        if (answer := _answer(before, old)) is not _UNKNOWN and answer != _answer(now, new)
    }
    if differing:
        set_option(twin.optimizer, option, _AsBefore(now, differing))


_UNKNOWN = object()


def _answer(function: Callable[[Any], Any], asked: Any) -> Any:
    try:
        return function(asked)
    except (LookupError, ValueError):  # it has looked the name up
        return _UNKNOWN
