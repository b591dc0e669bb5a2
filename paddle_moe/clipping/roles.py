"""Decides, once for each parameter, which total its gradient adds to."""

from collections.abc import Callable
from typing import Any

from paddle_moe import _paddle
from paddle_moe.parallel import marks
from paddle_moe.parallel.ownership import Ownership

Role = tuple[int, int, bool]  # bucket, tag, whether it is scaled

_LEFT_OUT = -1


class Roles:
    """Buckets are the labels, then one that is only watched for non-finite values, then a flag."""

    def __init__(
        self,
        labels: tuple[str, ...],
        label_func: Callable[[Any], str] | None,
        is_expert: Callable[[Any], bool] | None,
        watch_unclipped: bool,
    ) -> None:
        self.labels = labels
        self.watched = len(labels)
        self.buckets = len(labels) + 2
        self.ownership = Ownership()
        self._label_func = label_func
        self._is_expert = is_expert
        self._watch_unclipped = watch_unclipped
        self._tags: dict[str, int] = {}
        self._whole: dict[str, Any] | None = None

    def __call__(self, parameter: Any, group: int = 0, owned: bool | None = None) -> Role:
        """`owned` takes the place of what the ownership would say."""
        name = str(getattr(parameter, "name", "?"))
        tag = self._tags.setdefault(name, len(self._tags))
        if self._whole is None:
            self._whole = _paddle.whole_parameters()
        parameter = self._whole.get(name, parameter)
        mark = marks.read(parameter)
        if not mark.clipped:
            return self.watched if self._watch_unclipped else _LEFT_OUT, tag, False
        if self._is_expert is not None:
            mark = mark._replace(expert=bool(self._is_expert(parameter)))
        label = mark.label if self._label_func is None else self._label_func(parameter)
        if label not in self.labels:
            raise ValueError(
                f"label_func gives {label!r} for parameter '{name}'. "
                f"Add it to labels={self.labels}."
            )
        owned = self.ownership.counts(mark, name) if owned is None else owned
        counted = owned and not mark.later_copy
        return self.labels.index(label) if counted else self.watched, tag, True

    def end_step(self) -> None:
        self._whole = None

    def name_of(self, tag: int) -> str | None:
        return next((name for name, known in self._tags.items() if known == tag), None)
