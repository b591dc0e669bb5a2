"""A deep copy gives each parameter a new name, and Paddle's optimizers go by names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle_moe import _paddle
from paddle_moe.clip import global_norm
from paddle_moe.layout import marks


@dataclass(eq=False)
class _AsBefore:
    """A function of the user's, with its answers for the originals where the copies get others."""

    function: Callable[[Any], Any]
    by_name: dict[str, Any]

    def __call__(self, asked: Any) -> Any:
        name = getattr(asked, "name", asked)
        return self.by_name[name] if name in self.by_name else self.function(asked)


def follow_new_names(original: Any, twin: Any) -> None:
    both = zip(*map(_paddle.stepped_parameters, (original, twin)), strict=True)
    pairs = [(old, new) for (old, _), (new, _) in both if old.name != new.name]
    names = {old.name: new.name for old, new in pairs}
    _paddle.rename_state(twin, names)
    for clip in twin._attach_clips():
        global_norm.follow_new_names(clip, names)
    for old, new in pairs:
        marks.copy_to(new, old)
    _keep_answers(original, twin, "lr_ratio", pairs)
    _keep_answers(original, twin, "apply_decay_param_fun", [(a.name, b.name) for a, b in pairs])


def _keep_answers(original: Any, twin: Any, option: str, pairs: list[tuple[Any, Any]]) -> None:
    before, now = (_paddle.option(each, {}, option) for each in (original, twin))
    if before is None:
        return
    differing = {
        getattr(new, "name", new): answer
        for old, new in pairs
        if (answer := _answer(before, old)) is not _UNKNOWN and answer != _answer(now, new)
    }
    if differing:
        _paddle.set_option(twin, option, _AsBefore(now, differing))


_UNKNOWN = object()


def _answer(function: Callable[[Any], Any], asked: Any) -> Any:
    try:
        return function(asked)
    except (LookupError, ValueError):  # it has looked the name up
        return _UNKNOWN
