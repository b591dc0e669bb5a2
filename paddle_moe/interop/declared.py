"""What an optimizer keeps for a parameter, and how each piece is cut.

Paddle's accumulators are its declaration. One that has its parameter's shape is cut like the
parameter, and any other is whole, unless the class says otherwise. A user's does so in
`checkpoint_axes`, which gives for each axis of an accumulator the parameter's axis that it runs
along, or None.

Under DistributedOptimizer, an optimizer has `state_spans`: by the name of each parameter that this
rank does not step whole, the elements that it does. Its pieces are flat, and have only those.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_moe import _paddle
from paddle_moe._paddle import ParamGroup
from paddle_moe.layout.names import name_of

Axes = tuple[int | None, ...]


class Piece(NamedTuple):
    tensor: Tensor
    axes: Axes
    span: range | None = None  # if it has only these elements of a tensor with those axes


def is_distributed(optimizer: Any) -> bool:
    return hasattr(optimizer, "state_spans")


def span_of(optimizer: Any, parameter: Tensor) -> range | None:
    return getattr(optimizer, "state_spans", {}).get(parameter.name)


def _stepped_part(optimizer: Any, parameter: Tensor) -> Tensor:
    span, weight = span_of(optimizer, parameter), parameter.detach()
    return weight if span is None else _paddle.flat_view(weight, span)


def create_state(
    optimizer: Any, parameter: Tensor, group: ParamGroup, hollow: bool = False
) -> None:
    """Does nothing if it exists. With `hollow`, it may lack memory until it is given values."""
    if (span := span_of(optimizer, parameter)) is not None:
        name, parameter = parameter.name, _paddle.flat_view(parameter.detach(), span)
        parameter.name = name
    (_paddle.create_hollow_state if hollow else _paddle.create_state)(optimizer, parameter, group)


def follow_dtype(optimizer: Any, parameter: Tensor) -> None:
    """After a cast, a master must not stay behind: it would undo these steps after a cast back."""
    if not _is_ours(optimizer) or not _paddle.has_outlived_its_dtype(optimizer, parameter):
        return
    if parameter.is_dist():
        raise NotImplementedError(
            f"Parameter '{name_of(parameter)}' is a DistTensor, and has been cast since its last "
            "step, which its master weight cannot follow. Make a new optimizer."
        )
    if not _paddle.uses_master(optimizer, parameter):
        return _paddle.drop_master(optimizer, parameter.name)
    weight = _stepped_part(optimizer, parameter)
    return _paddle.add_master(optimizer, parameter.name, weight.astype("float32"))


def let_weight_lead(optimizer: Any, parameter: Tensor) -> None:
    """What the next step of an optimizer of ours does for a weight that was set by hand."""
    state = optimizer_state(optimizer, parameter) if _is_ours(optimizer) else {}
    if "master" not in state or parameter.is_dist():
        return
    master, weight = state["master"].tensor, _stepped_part(optimizer, parameter)
    own, known = weight.astype("float32"), _paddle.on_device(master, _paddle.device_of(weight))
    is_kept = own == known.astype(weight.dtype).astype("float32")
    if not is_kept.all():
        _paddle.copy_into(master, paddle.where(is_kept, known, own))


def _is_ours(optimizer: Any) -> bool:
    return getattr(optimizer, "follows_weights", False)


def optimizer_state(optimizer: Any, parameter: Tensor) -> dict[str, Piece]:
    follow_dtype(optimizer, parameter)
    held = {
        field: at[key] for field, (at, key) in _paddle.state_entries(optimizer, parameter).items()
    }
    if (span := span_of(optimizer, parameter)) is not None:
        scalars, axes = _paddle.scalar_state(optimizer), tuple(range(parameter.ndim))
        return {
            field: Piece(tensor, (None,)) if field in scalars else Piece(tensor, axes, span)
            for field, tensor in held.items()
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
