"""Lets Paddle's helpers reach a gradient that we have moved to `main_grad`.

`Layer.zero_grad` and `nn.utils.clip_grad_*` pass over a parameter whose `grad` is None, and that
look is all that shows of them. So parameters get properties in front of `Tensor`'s. A subclass for
ours alone would not do: `paddle.save` goes by the exact class.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import paddle

from paddle_moe._paddle.callers import in_gradient_helper


@cache
def show_main_grad_to_helpers(is_moved: Callable[[paddle.Tensor], bool]) -> None:
    """For the parameters that `is_moved` picks, whose `main_grad` a new `grad` also replaces."""
    for name in ("grad", "grad_"):
        stock = getattr(paddle.base.core.eager.Tensor, name)
        setattr(paddle.base.framework.EagerParamBase, name, _in_front_of(stock, is_moved))


def _in_front_of(stock: Any, is_moved: Callable[[paddle.Tensor], bool]) -> property:
    def read(parameter: paddle.Tensor) -> Any:
        own = stock.__get__(parameter)
        is_shown = own is None and is_moved(parameter) and in_gradient_helper()
        return parameter.main_grad if is_shown else own

    def write(parameter: paddle.Tensor, gradient: Any) -> None:
        stock.__set__(parameter, gradient)
        if is_moved(parameter):
            parameter.main_grad = None

    return property(read, write, doc=stock.__doc__)
