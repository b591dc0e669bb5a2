"""Activations under Hugging Face's names."""

from collections.abc import Callable
from functools import partial

from paddle import Tensor
from paddle.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate=True),
    "relu": functional.relu,
    "silu": functional.silu,
}
