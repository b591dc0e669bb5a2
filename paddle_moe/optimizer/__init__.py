"""Paddle's optimizers, with the same arguments and state, stepping all tensors in one pass.

Weights of a half type get float32 masters, unless `multi_precision=False` is passed.
"""

from typing import Any

import paddle

from paddle_moe.optimizer import adam
from paddle_moe.optimizer.arguments import signature_of
from paddle_moe.optimizer.distributed import DistributedOptimizer
from paddle_moe.optimizer.fused import Fused
from paddle_moe.optimizer.method import Method

__all__ = ["SGD", "Adam", "AdamW", "DistributedOptimizer"]


class SGD(Fused, paddle.optimizer.SGD):
    """`paddle.optimizer.SGD`, fused."""

    _method_class = Method

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._construct(arguments, options)


class Adam(Fused, paddle.optimizer.Adam):
    """`paddle.optimizer.Adam`, fused, whatever `use_multi_tensor` says."""

    _method_class = adam.AdamMethod

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._construct(arguments, options)


class AdamW(Fused, paddle.optimizer.AdamW):
    """`paddle.optimizer.AdamW`, fused. `lr_ratio` works on the CPU too."""

    _method_class = adam.AdamWMethod

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._construct(arguments, options)


# So that help() and inspect.signature show the arguments of the installed Paddle.
for _fused in (SGD, Adam, AdamW):
    vars(_fused)["__init__"].__signature__ = signature_of(vars(_fused.__bases__[1])["__init__"])
