"""What an optimizer keeps for a parameter, and how each piece is cut.

Paddle's accumulators are its declaration. One that has its parameter's shape is cut like the
parameter, unless the optimizer's class lists it as a single number. Any other is whole.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe import _paddle


class Piece(NamedTuple):
    tensor: Tensor
    is_cut: bool


def optimizer_state(optimizer: Any, parameter: Tensor) -> dict[str, Piece]:
    held = {
        field: at[key] for field, (at, key) in _paddle.state_slots(optimizer, parameter).items()
    }
    return {
        field: Piece(tensor, is_cut(optimizer, field, tensor.shape, parameter.shape))
        for field, tensor in held.items()
    }


def is_cut(
    optimizer: Any, field: str, shape: Sequence[int], parameter_shape: Sequence[int]
) -> bool:
    return field not in _paddle.scalar_state(optimizer) and tuple(shape) == tuple(parameter_shape)
