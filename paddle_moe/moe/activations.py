"""Activations under Hugging Face's names."""

from collections.abc import Callable

from paddle import Tensor
from paddle.nn import functional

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
