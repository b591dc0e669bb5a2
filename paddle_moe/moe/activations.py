"""Activations under Hugging Face's names."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from paddle_moe import _paddle, ops

Activation = Callable[[Tensor], Tensor]


def _gelu_tanh(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate=True)


ACTIVATIONS: dict[str, Activation] = {
    "gelu": functional.gelu,
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "relu": functional.relu,
    "silu": functional.silu,
}


def first_name_of(activation: Activation) -> str | Activation:
    """One that has no name here stands for itself."""
    return next((name for name, each in ACTIVATIONS.items() if each is activation), activation)


def activate(x: Tensor, name: str, gated: bool) -> Tensor:
    """If gated, `x` is `[gate | up]`."""
    if not gated:
        return ACTIVATIONS[name](x)
    if name == "silu" and (fused := _paddle.swiglu(x)) is not None:
        return fused
    gate, up = paddle.split(x, 2, axis=-1)
    return ACTIVATIONS[name](gate) * up


def activate_and_weigh(x: Tensor, shares: Tensor, name: str, gated: bool) -> Tensor:
    """For a matrix, and a column with a factor for each of its rows."""
    shares = _paddle.cast(shares, x.dtype)
    if gated and name == "silu" and x.dtype == paddle.float32 and x.place.is_cpu_place():
        return _WeightedSwiglu.apply(x, shares)
    return activate(x, name, gated) * shares


class _WeightedSwiglu(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.wanted = [not each.stop_gradient for each in inputs]
        ctx.save_for_backward(*inputs)
        return ops.swiglu(*map(_paddle.packed, inputs))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wide, shares = map(_paddle.packed, ctx.saved_tensor())
        found = ops.swiglu_backward(wide, shares, _paddle.packed(gradient))
        return tuple(
            each if wanted else None for each, wanted in zip(found, ctx.wanted, strict=True)
        )
