"""What an optimizer keeps for a parameter, and how each piece is cut.

Paddle's accumulators are its declaration. One that has its parameter's shape is cut like the
parameter, and any other is whole, unless the class says otherwise. A user's does so in
`checkpoint_axes`, which gives for each axis of an accumulator the parameter's axis that it runs
along, or None.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe import _paddle
from paddle_moe.parallel.parameters import name_of

Axes = tuple[int | None, ...]


class Piece(NamedTuple):
    tensor: Tensor
    axes: Axes


def optimizer_state(optimizer: Any, parameter: Tensor) -> dict[str, Piece]:
    held = {
        field: at[key] for field, (at, key) in _paddle.state_slots(optimizer, parameter).items()
    }
    return {
        field: Piece(tensor, _axes(optimizer, field, tensor.shape, parameter))
        for field, tensor in held.items()
    }


def _axes(optimizer: Any, field: str, shape: Sequence[int], parameter: Tensor) -> Axes:
    own, sizes = tuple(range(parameter.ndim)), list(parameter.shape)
    if (given := getattr(optimizer, "checkpoint_axes", {}).get(field)) is not None:
        axes = tuple(given(parameter) if callable(given) else given)
        if len(axes) != len(shape) or any(
            axis is not None and (axis not in own or sizes[axis] != size)
            for axis, size in zip(axes, shape, strict=True)
        ):
            raise ValueError(
                f"checkpoint_axes gives {axes} for '{field}', but that has the shape {list(shape)} "
                f"and '{name_of(parameter)}' has {sizes}. Give an axis of that, or None, for each."
            )
        return axes
    if field in _paddle.stacked_state(optimizer):
        return None, *own
    is_alike = field not in _paddle.scalar_state(optimizer) and list(shape) == sizes
    return own if is_alike else (None,) * len(shape)
