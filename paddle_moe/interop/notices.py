"""Tells optimizers what has happened to their parameters, before they next use them.

A parameter does not know its optimizers. So a notice waits with the parameter, and each optimizer
collects it at its next step or checkpoint.
"""

import weakref
from collections.abc import Callable, Iterable

from paddle import Tensor

from paddle_moe._paddle.optimizers import Optimizer, stepped_parameters
from paddle_moe._paddle.patches import before_paddles_updates
from paddle_moe.layout import records

Notice = Callable[[Optimizer, Tensor], None]  # it may raise, and then comes again

_heard: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()
_for_every_tensor: dict[str, tuple[int, Notice]] = {}
_count = 0


def post(
    subject: str, parameters: Iterable[Tensor], notice: Notice, known_to: Iterable[Optimizer] = ()
) -> None:
    """Leaves a notice with the parameters, in the place of an earlier one on that subject."""
    global _count
    _count += 1
    for each in parameters:
        records.edit(each).notices[subject] = _count, notice
        before_paddles_updates(deliver)
    _heard.update(dict.fromkeys(known_to, _count))


def post_for_every_tensor(subject: str, notice: Notice, known_to: Iterable[Optimizer]) -> None:
    """Leaves a notice for optimizers that step views of flat buffers in place of parameters."""
    post(subject, (), notice, known_to)
    _for_every_tensor[subject] = _count, notice
    before_paddles_updates(deliver)


def deliver(optimizer: Optimizer, _is_group: bool = False) -> None:
    if (heard := _heard.setdefault(optimizer, 0)) == _count:
        return
    for parameter, _ in stepped_parameters(optimizer):
        for number, notice in (_for_every_tensor | records.read(parameter).notices).values():
            if number > heard:
                notice(optimizer, parameter)
    _heard[optimizer] = _count


def introduce(optimizer: Optimizer) -> None:
    _heard.setdefault(optimizer, 0)


def known_optimizers() -> list[Optimizer]:
    """The optimizers of ours, and those of Paddle's that have asked for notices."""
    return list(_heard)
