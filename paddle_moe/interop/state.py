"""What an optimizer keeps for a parameter, and how each tensor of that is cut."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe._paddle.declarations import scalar_state, stacked_state
from paddle_moe._paddle.optimizers import (
    Optimizer,
    ParamGroup,
    create_hollow_state,
    create_state,
    drop_state,
    state_undoer,
    tables_of,
    take_pending_state,
)
from paddle_moe._paddle.tensors import contiguous, copy_into, device_of, on_device, uninitialised

Axes = tuple[int | None, ...]  # for each axis of a tensor, the parameter's that it runs along


class Halved(Protocol):
    """A float32 master of which the state's tensor is only the remainder."""

    def upper_half(self) -> Tensor: ...

    def taker(self, master: NDArray[Any]) -> Callable[[], None]: ...


class StateTensor(NamedTuple):
    tensor: Tensor
    axes: Axes
    span: range | None = None  # under ZeRO it is flat, and has only these elements
    halved: Halved | None = None


class OptimizerState(Protocol):
    """The state of our optimizers and of Paddle's, as checkpoints and `shard_model` use it."""

    @property
    def spans(self) -> Mapping[str, range]:
        """This rank's elements, by the name of each parameter that it does not step whole."""

    @property
    def is_distributed(self) -> bool:
        """Whether ranks have slices of it, by a DistributedOptimizer or fleet's `split_param`."""

    @property
    def gives_views(self) -> bool:
        """Whether its tensors must keep their memory, as they are parts of others."""

    def tensors(
        self, parameter: Tensor, shape: Sequence[int] | None = None
    ) -> dict[str, StateTensor]:
        """A parameter's state by field. `shape` is the one that it had when that was made."""

    def create(self, parameter: Tensor, group: ParamGroup, hollow: bool = False) -> None:
        """Makes what is missing. With `hollow`, the caller must give that its values."""

    def drop(self, parameter: Tensor) -> None: ...

    def before_saving(self, parameter: Tensor, group: ParamGroup) -> None:
        """Does now what the next step would do to the state first."""

    def forget_pending(self) -> None:
        """Drops what `set_state_dict` has left for the first step."""

    def undoer(self) -> Callable[[], None]:
        """A function that puts back which tensors there are."""


def state_of(optimizer: Optimizer) -> OptimizerState:
    return vars(optimizer).get("rule_state") or PaddleState(optimizer)


class PaddleState:
    """An optimizer's accumulators, which are cut like their parameter if they have its shape.

    A class may say otherwise in `checkpoint_axes`.
    """

    is_distributed = gives_views = False

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.spans: dict[str, range] = {}

    def tensors(
        self, parameter: Tensor, shape: Sequence[int] | None = None
    ) -> dict[str, StateTensor]:
        entries = tables_of(self._optimizer).entries(parameter)
        sizes = list(parameter.shape if shape is None else shape)
        return {
            field: StateTensor(held[key], self._axes(field, held[key].shape, parameter, sizes))
            for field, (held, key) in entries.items()
        }

    def create(self, parameter: Tensor, group: ParamGroup, hollow: bool = False) -> None:
        create = create_hollow_state if hollow else create_state
        create(self._optimizer, parameter, group)

    def drop(self, parameter: Tensor) -> None:
        drop_state(self._optimizer, parameter)

    def before_saving(self, parameter: Tensor, group: ParamGroup) -> None:
        pass

    def forget_pending(self) -> None:
        take_pending_state(self._optimizer)

    def undoer(self) -> Callable[[], None]:
        return state_undoer(self._optimizer)

    def _axes(self, field: str, shape: Sequence[int], parameter: Tensor, sizes: list[int]) -> Axes:
        optimizer, own = self._optimizer, tuple(range(len(sizes)))
        if (given := getattr(optimizer, "checkpoint_axes", {}).get(field)) is not None:
            axes = tuple(given(parameter) if callable(given) else given)
            if len(axes) != len(shape) or any(
                axis is not None
                and (axis not in own or size not in (sizes[axis], parameter.shape[axis]))
                for axis, size in zip(axes, shape, strict=True)
            ):
                raise ValueError(
                    f"checkpoint_axes gives {axes} for '{field}', but that has the shape "
                    f"{list(shape)} and its parameter {sizes}. Give an axis of that, or None, for "
                    "each."
                )
            return axes
        if field in stacked_state(optimizer):
            return None, *own
        is_alike = field not in scalar_state(optimizer) and list(shape) == sizes
        return own if is_alike else (None,) * len(shape)


@without_auto_cast()
def let_weight_lead(master: Tensor, weight: Tensor) -> None:
    """Gives a master the weight's value wherever it no longer rounds to that."""
    own, known = weight.astype("float32"), on_device(master, device_of(weight))
    if 0 in weight.shape:
        return
    # Paddle 2.6's own cast cuts off on the CPU, where a step rounds.
    ops.transfer(
        contiguous(known), narrow := uninitialised(own.shape, weight.dtype, device_of(own))
    )
    is_kept = own == (rounded := narrow.astype("float32"))
    is_kept |= known - own == rounded - known  # compact state rounds a tie the other way
    if not is_kept.all():
        copy_into(master, paddle.where(is_kept, known, own))
