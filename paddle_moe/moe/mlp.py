"""Defines the dense MLP, which also serves as shared experts, and the activations by name."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe._paddle.operators import swiglu
from paddle_moe.sharding.shards import declare_parts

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


def normal(deviation: float) -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(0.0, deviation))


def linear(inputs: int, outputs: int, bias: bool, deviation: float) -> nn.Linear:
    return nn.Linear(inputs, outputs, normal(deviation), None if bias else False)


class MLP(nn.Layer):
    """Runs two linear layers with an activation between them."""

    gated = False

    def __init__(
        self, hidden: int, inner: int, activation: str, bias: bool, deviation: float
    ) -> None:
        super().__init__()
        self.activation = activation
        self.up_proj = linear(hidden, inner * (2 if self.gated else 1), bias, deviation)
        declare_parts(self.up_proj.weight, 2 if self.gated else 1)
        self.down_proj = linear(inner, hidden, bias, deviation)

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        return {"activation": first_name_of(ACTIVATIONS[self.activation])}

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(activate(self.up_proj(x), self.activation, self.gated))


class GatedMLP(MLP):
    """Runs a gated MLP, whose `up_proj` gives `[gate | up]` as a gated expert's `w1` does."""

    gated = True
