"""The state of an optimizer under fleet's `split_param`, as that of the whole parameters."""

from collections.abc import Callable, Sequence

from paddle import Tensor

from paddle_moe._paddle.fleet import FleetSlice
from paddle_moe._paddle.optimizers import ParamGroup
from paddle_moe._paddle.tensors import flat_view
from paddle_moe.interop.state import OptimizerState, StateTensor


class SplitState:
    """`inner` is that of the optimizer inside, which knows only flat slices with padding."""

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
                    flat_view(each.tensor, range(len(span))), axes, span, each.halved
                )
            elif 0 in each.axes:
                raise NotImplementedError(
                    f"The optimizer's '{field}' is not shaped like its weight, so a checkpoint "
                    "cannot join the slices of split_param. Turn that off."
                )
        return found

    def create(self, parameter: Tensor, group: ParamGroup, hollow: bool = False) -> None:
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
