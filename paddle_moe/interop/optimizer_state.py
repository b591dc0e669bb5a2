"""Gives one interface to the state of any optimizer, Paddle's own and fleet's included."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from paddle import Tensor

from paddle_moe._paddle.declarations import scalar_state, stacked_state
from paddle_moe._paddle.fleet import FleetSlice
from paddle_moe._paddle.optimizers import (
    Optimizer,
    ParamGroup,
    create_lazy_state,
    create_state,
    drop_state,
    state_undoer,
    tables_of,
    take_pending_state,
)
from paddle_moe._paddle.tensors import flat_view
from paddle_moe.layout.state_tensor import Axes, StateTensor


class OptimizerState(Protocol):
    """Gives access to an optimizer's state by parameter, for checkpoints and `shard_model`."""

    @property
    def spans(self) -> Mapping[str, range]:
        """This rank's elements, by the name of each parameter that it does not step whole."""

    @property
    def is_distributed(self) -> bool:
        """Whether it is partitioned, by a DistributedOptimizer or by fleet's `split_param`."""

    @property
    def gives_views(self) -> bool:
        """Whether its tensors must keep their memory, as they are parts of others."""

    def tensors(
        self, parameter: Tensor, shape: Sequence[int] | None = None
    ) -> dict[str, StateTensor]:
        """A parameter's state by field. `shape` is the one that it had when that was made."""

    def create(self, parameter: Tensor, group: ParamGroup, lazy: bool = False) -> None:
        """Makes what is missing. With `lazy`, the caller must give that its values."""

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
    """Adapts Paddle's own accumulators, which are sharded like a parameter of the same shape.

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

    def create(self, parameter: Tensor, group: ParamGroup, lazy: bool = False) -> None:
        create = create_lazy_state if lazy else create_state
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


class SplitState:
    """Adapts fleet's `split_param`, whose `inner` state has only flat, padded ZeRO partitions."""

    is_distributed = gives_views = True

    def __init__(self, inner: OptimizerState, slices: list[FleetSlice]) -> None:
        self._inner, self._slices = inner, {each.whole.name: each for each in slices}
        self.spans = {name: each.span for name, each in self._slices.items()}

    def tensors(
        self, parameter: Tensor, shape: Sequence[int] | None = None
    ) -> dict[str, StateTensor]:
        if (flat := self._flat(parameter)) is None:
            return {}
        span, axes = self.spans[parameter.name], tuple(range(parameter.ndim))
        found = self._inner.tensors(flat)
        for field, each in found.items():
            if each.axes == (0,):
                found[field] = StateTensor(
                    flat_view(each.tensor, range(len(span))), axes, span, each.compact
                )
            elif 0 in each.axes:
                raise NotImplementedError(
                    f"The optimizer's '{field}' is not shaped like its weight, so a checkpoint "
                    "cannot join the ZeRO partitions of split_param. Turn that off."
                )
        return found

    def create(self, parameter: Tensor, group: ParamGroup, lazy: bool = False) -> None:
        if (flat := self._flat(parameter)) is not None:
            self._inner.create(flat, group)

    def drop(self, parameter: Tensor) -> None:
        self._inner.drop(self._slices[parameter.name].flat)

    def before_saving(self, parameter: Tensor, group: ParamGroup) -> None:
        if (flat := self._flat(parameter)) is not None:
            self._inner.before_saving(flat, group)

    def forget_pending(self) -> None:
        self._inner.forget_pending()

    def undoer(self) -> Callable[[], None]:
        return self._inner.undoer()

    def _flat(self, parameter: Tensor) -> Tensor | None:
        if not (own := self._slices[parameter.name]).span:
            return None
        own.fill()
        return own.flat
