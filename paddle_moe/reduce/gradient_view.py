"""Keeps a parameter's gradient in its place in a flat bucket, whatever backward and users do."""

import weakref
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import (
    cast,
    contiguous,
    device_of,
    drop_own_gradients,
    dtype_name,
    flat_view,
    on_device,
    own_gradient,
    rows_as_dense,
    set_own_gradient,
)
from paddle_moe.layout.spec import name_of

_CLEARING = ("clear_gradient", "clear_grad")
_LARGE = 1 << 14  # elements. A smaller gradient that lies elsewhere can stay there until the step


class GradientView:
    """Makes one parameter's gradient a view of a flat bucket, without keeping it alive.

    A widened gradient is an fp32 `main_grad`, which we add to. Any other is `grad`, which Paddle
    adds to.
    """

    def __init__(self, parameter: Tensor, flat: Tensor, is_widened: bool) -> None:
        self._parameter: Callable[[], Tensor] = weakref.ref(parameter)
        self._flat, self._address, self.is_widened = flat, flat.data_ptr(), False
        self.is_large = flat.shape[0] >= _LARGE
        if is_widened:
            self.widen()
        else:
            narrow(parameter)

    def has_been_halved(self) -> bool:
        """Whether the weight has been cast to bf16 or fp16 since it got its float32 place."""
        is_half = not self.is_widened and self._parameter().element_size() == 2
        return is_half and dtype_name(self._flat) == "float32"

    def widen(self) -> None:
        self.is_widened, fields = True, vars(parameter := self._parameter())
        # Paddle's own would leave main_grad as it is, and nothing would show the call.
        fields.update(dict.fromkeys(_CLEARING, _Clearing(parameter)))
        fields.setdefault("main_grad", None)

    def attach(self) -> None:
        parameter = self._parameter()
        # A new tensor each time, since clearing a gradient takes the memory from that object.
        view = flat_view(self._flat, range(self._flat.shape[0]), parameter.shape)
        if self.is_widened:
            parameter.main_grad = view
        elif self._is_cast(parameter):
            drop_own_gradients([parameter])
        else:
            set_own_gradient(parameter, view)

    def take_in(self) -> None:
        """Moves the gradient here if it lies elsewhere. A missing one becomes zeros."""
        own = own_gradient(parameter := self._parameter())
        gradient = getattr(parameter, "main_grad", None) if self.is_widened else own
        if gradient is None or not gradient.is_dense() or gradient.data_ptr() != self._address:
            if self._is_cast(parameter):  # the next step makes buckets of its new type
                return
            self._copy(parameter, gradient, adds=False)
            self.attach()
        if self.is_widened and own is not None:
            self._copy(parameter, own, adds=True)
            drop_own_gradients([parameter])

    def _is_cast(self, parameter: Tensor) -> bool:
        return not self.is_widened and bool(parameter.dtype != self._flat.dtype)

    def _copy(self, parameter: Tensor, gradient: Any, adds: bool) -> None:
        if gradient is not None:
            if gradient.is_selected_rows():
                gradient = rows_as_dense(gradient, parameter)
            if not gradient.is_dense() or gradient.size != self._flat.shape[0]:
                raise ValueError(
                    f"The gradient of parameter '{name_of(parameter)}' must be a dense tensor of "
                    f"its {self._flat.shape[0]} elements. Set another, or None."
                )
            gradient = on_device(contiguous(gradient), device_of(self._flat))
        ops.copy_scale_add(gradient, self._flat, adds=adds)


class _Clearing:
    """Replaces `clear_gradient` on a parameter whose gradient is in `main_grad`."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter: Callable[[], Tensor] = weakref.ref(parameter)
        self.main_grad_is_users = has_users_main_grad(parameter)

    def __call__(self, set_to_zero: bool = True) -> None:
        drop_own_gradients([parameter := self._parameter()])
        if not set_to_zero:
            parameter.main_grad = None
        elif getattr(parameter, "main_grad", None) is not None:
            ops.scale_([parameter.main_grad], 1)  # which counts as a write
            ops.copy_scale_add(None, parameter.main_grad)


def has_users_main_grad(parameter: Tensor) -> bool:
    clearing = vars(parameter).get(_CLEARING[0])
    is_ours = isinstance(clearing, _Clearing) and not clearing.main_grad_is_users
    return hasattr(parameter, "main_grad") and not is_ours


def narrow(parameter: Tensor) -> None:
    """Leaves a widened parameter as any other optimizer expects it, with its gradient."""
    fields = vars(parameter)
    if not isinstance(fields.get(_CLEARING[0]), _Clearing):
        return
    left = None if has_users_main_grad(parameter) else fields.pop("main_grad", None)
    if left is not None:
        set_own_gradient(parameter, cast(left, parameter.dtype))
    for name in _CLEARING:
        del fields[name]
