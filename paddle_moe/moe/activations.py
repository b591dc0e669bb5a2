"""Activations under Hugging Face's names."""

from collections.abc import Callable

import paddle
from paddle import Tensor
from paddle.nn import functional

from paddle_moe._paddle.operators import swiglu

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
    """An activation's first name. One that has no name here stands for itself."""
    return next((name for name, each in ACTIVATIONS.items() if each is activation), activation)


def activate(x: Tensor, name: str, gated: bool) -> Tensor:
    """Applies the activation. If gated, `x` is `[gate | up]`."""
    if not gated:
        return ACTIVATIONS[name](x)
    if name == "silu" and (fused := swiglu(x)) is not None:
        return fused
    gate, up = paddle.split(x, 2, axis=-1)
    return ACTIVATIONS[name](gate) * up
