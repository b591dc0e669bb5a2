"""Makes the router's losses results of a recomputed part, whoever has written that part.

The default mode of Paddle's `recompute` runs forward without gradients, and later sends backward
only through what the part has returned. So the losses of the layers inside are returned too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from paddle_moe._paddle.patches import around_recompute
from paddle_moe.moe.balance import Figures

_collectors: list[list[Figures]] = []  # from the outside in


def watch() -> None:
    around_recompute(_with_losses)


@contextmanager
def collecting() -> Iterator[list[Figures]]:
    """Yields the figures of the calls inside it, which are those of the global batch."""
    _collectors.append(found := list[Figures]())
    try:
        yield found
    finally:
        _collectors.pop()


def is_collecting() -> bool:
    return bool(_collectors)


def note(figures: Figures) -> None:
    if _collectors:
        _collectors[-1].append(figures)


def _with_losses(stock: Callable[..., Any], function: Any, *arguments: Any, **options: Any) -> Any:
    if not paddle.is_grad_enabled():
        return stock(function, *arguments, **options)
    first: list[tuple[type, list[Figures]]] = []  # the form of the result, and the layers' calls

    def extended(*given: Any, **named: Any) -> Any:
        with collecting() as found:
            result = function(*given, **named)
        if not paddle.is_grad_enabled():
            first.append((type(result), found))
        if not found:
            return result
        losses = (loss.clone() for each in found for loss in each.losses)
        return (*result, *losses) if isinstance(result, tuple | list) else (result, *losses)

    results = stock(extended, *arguments, **options)
    form, found = first.pop()
    if not found:
        return results
    results = list(results)
    for each in reversed(found):
        each.z_loss = None if each.z_loss is None else results.pop()
        each.aux_loss = results.pop()
    for each in found:
        note(each)
    return tuple(results) if issubclass(form, tuple) else results if form is list else results[0]
