"""Keeps each parameter's gradient in its place in a flat bucket, whatever backward and users do."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe.layout.names import name_of
from paddle_moe.reduce.buckets import Span

_CLEARING = ("clear_gradient", "clear_grad")
# A hook cannot be taken off again, so each parameter gets one pair, which serves its newest view.
_newest: "dict[int, Callable[[], GradientView | None]]" = {}


class GradientView:
    """A widened one is `main_grad`, which we add to. Any other is `grad`, which Paddle adds to."""

    def __init__(self, parameter: Tensor, bucket: Tensor, span: Span, is_widened: bool) -> None:
        self.parameter, self.is_widened, self._bucket = parameter, is_widened, bucket
        self._place = range(span.offset, span.offset + span.size)
        self._flat = _paddle.flat_view(bucket, self._place)
        self._address = self._flat.data_ptr()
        self.before_backward: Callable[[bool], None]
        self.after_backward: Callable[[], None]
        self.on_replacement: Callable[[], None]
        self.reduced_part_of_bucket: Callable[[], range | None]
        key = id(parameter)
        if key not in _newest:
            weakref.finalize(parameter, _newest.pop, key)
            _paddle.before_accumulation(parameter, partial(_before_backward, key))
            _paddle.after_accumulation(parameter, partial(_after_backward, key))
        self.main_grad_is_users = has_users_main_grad(parameter)
        earlier, _newest[key] = view_of(parameter), weakref.ref(self)
        if earlier is not None:
            earlier.on_replacement()
        if is_widened:
            self.widen()
        elif earlier is not None and earlier.is_widened:
            self._leave_main_grad()

    @property
    def has_been_halved(self) -> bool:
        """Whether the weight has been cast to a half type since it got its float32 place."""
        is_half = self.parameter.dtype in _paddle.HALF_TYPES
        return not self.is_widened and is_half and _paddle.dtype_name(self._flat) == "float32"

    def widen(self) -> None:
        self.is_widened, fields = True, vars(self.parameter)
        fields.setdefault("main_grad", None)
        # Paddle's own would leave main_grad as it is, and nothing would show the call.
        fields.update(dict.fromkeys(_CLEARING, _clearing(weakref.ref(self.parameter))))
        _paddle.show_main_grad_to_helpers(_is_widened)

    def attach(self) -> None:
        # A new tensor each time, since clearing a gradient takes the memory from that object.
        view = _paddle.flat_view(self._bucket, self._place, self.parameter.shape)
        if self.is_widened:
            self.parameter.main_grad = view
        elif self._is_cast():
            _paddle.drop_own_gradients([self.parameter])
        else:
            _paddle.set_own_gradient(self.parameter, view)

    def take_in(self, adds: bool = False) -> None:
        """Moves the gradient here if it lies elsewhere. A missing one becomes zeros."""
        parameter = self.parameter
        own = _paddle.own_gradient(parameter)
        gradient = getattr(parameter, "main_grad", None) if self.is_widened else own
        if gradient is None or not gradient.is_dense() or gradient.data_ptr() != self._address:
            if self._is_cast():
                return
            self._copy(gradient, adds)
            self.attach()
        if self.is_widened and own is not None:
            self._copy(own, adds=True)
            _paddle.drop_own_gradients([parameter])

    def reduced_span(self) -> range | None:
        """The elements that this rank steps. None unless they have been through a step."""
        if (part := self.reduced_part_of_bucket()) is None:
            return None
        start, stop = max(part.start, self._place.start), min(part.stop, self._place.stop)
        return range(start - self._place.start, stop - self._place.start)

    def release(self) -> None:
        """Leaves the parameter as any other optimizer expects it."""
        if view_of(self.parameter) is not self:
            return
        _newest[id(self.parameter)] = _no_view
        self._remove_attributes()

    def _remove_attributes(self) -> None:
        for name in (*_CLEARING, *["main_grad"] * (not self.main_grad_is_users)):
            vars(self.parameter).pop(name, None)

    def _leave_main_grad(self) -> None:
        if (left := getattr(self.parameter, "main_grad", None)) is not None:
            _paddle.set_own_gradient(self.parameter, _paddle.cast(left, self.parameter.dtype))
        self._remove_attributes()

    def _is_cast(self) -> bool:
        """Then its gradient stays outside, until the next step makes new buckets."""
        return not self.is_widened and bool(self.parameter.dtype != self._flat.dtype)

    def _copy(self, gradient: Any, adds: bool) -> None:
        if gradient is not None:
            if gradient.is_selected_rows():
                gradient = _paddle.rows_as_dense(gradient, self.parameter)
            if not gradient.is_dense() or gradient.size != len(self._place):
                raise ValueError(
                    f"The gradient of parameter '{name_of(self.parameter)}' must be a dense tensor "
                    f"of its {len(self._place)} elements. Set another, or None."
                )
            gradient = _paddle.on_device(_paddle.packed(gradient), _paddle.device_of(self._flat))
        ops.transfer(gradient, self._flat, adds=adds)


def view_of(parameter: Tensor) -> GradientView | None:
    return _newest.get(id(parameter), _no_view)()


def has_users_main_grad(parameter: Tensor) -> bool:
    view = view_of(parameter)
    is_ours = view is not None and view.is_widened and not view.main_grad_is_users
    return hasattr(parameter, "main_grad") and not is_ours


def _is_widened(parameter: Tensor) -> bool:
    return (view := view_of(parameter)) is not None and view.is_widened


def _no_view() -> None:
    return None


def _before_backward(key: int, too_late: bool) -> None:
    if (view := _newest.get(key, _no_view)()) is not None:
        view.before_backward(too_late)


def _after_backward(key: int) -> None:
    if (view := _newest.get(key, _no_view)()) is not None:
        view.after_backward()


def _clearing(reference: Callable[[], Any]) -> Callable[..., None]:
    def clear_gradient(set_to_zero: bool = True) -> None:
        parameter = reference()
        _paddle.drop_own_gradients([parameter])
        if not set_to_zero:
            parameter.main_grad = None
        elif getattr(parameter, "main_grad", None) is not None:
            ops.transfer(None, parameter.main_grad)

    return clear_gradient
