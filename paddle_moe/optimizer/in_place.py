"""The usual way: all tensors are updated where they lie, by one call to the extension."""

from functools import partial
from typing import Any

from paddle import Tensor

from paddle_moe import _checks, _paddle, ops
from paddle_moe._paddle import ParamGroup
from paddle_moe.clip.measure import Gradients
from paddle_moe.clip.verdict import Verdict
from paddle_moe.interop import declared
from paddle_moe.layout.names import name_of
from paddle_moe.optimizer import state
from paddle_moe.optimizer.method import Method

LeftOut = list[tuple[Tensor, Tensor, int]]  # parameter, gradient, index of its group


class InPlaceUpdate:
    def __init__(self, optimizer: Any, method: Method) -> None:
        self._method = method
        self._updater = ops.Updater(method.rule(optimizer))
        self._functions = state.functions_of(optimizer)

    def load(self, optimizer: Any, groups: list[ParamGroup], gradients: Gradients) -> LeftOut:
        """Checks every tensor and changes none. Returns those that need the staged way."""

        def ask(parameter: Tensor, index: int) -> state.UpdateOptions | None:
            if not state.has_fused_form(optimizer, parameter):
                declared.follow_dtype(optimizer, parameter)
                return None
            _checks.has_storage(f"Parameter '{name_of(parameter)}'", parameter)
            declared.create_state(optimizer, parameter, groups[index])
            declared.follow_dtype(optimizer, parameter)
            self._method.place_state(optimizer, parameter)
            regularizer = state.regularizer_of(optimizer, parameter)
            return state.options_for(
                optimizer, parameter, state.of(optimizer, parameter), regularizer
            )

        if (functions := state.functions_of(optimizer)) != self._functions:
            self._functions = functions
            self.forget()
        settings = [self._method.settings(optimizer, group) for group in groups]
        arguments = (gradients.lists, gradients.source, ask, settings)
        left_out = self._updater.load(*arguments, partial(_paddle.state_dicts, optimizer))
        packs = gradients.source == ops.Source.PARAMETERS and _pack_gradients(left_out)
        if _paddle.fuse_state(optimizer) or packs:
            left_out = self._updater.load(*arguments, partial(_paddle.state_dicts, optimizer))
        for parameter, gradient, _ in left_out:
            if gradient.is_selected_rows():
                self._method.check_sparse(optimizer, parameter)
        return left_out

    def run(self, rate: float, verdict: Verdict | None, skip_flag: Tensor | bool | None) -> None:
        tensor, table = (None, None) if verdict is None else (verdict.tensor, verdict.table)
        self._updater.run(rate, tensor, skip_flag, table)

    def forget(self) -> None:
        self._updater.forget()


def _pack_gradients(left_out: LeftOut) -> bool:
    """A weight that is used transposed gets a strided gradient. A copy is the short way."""
    strided = [
        (parameter, gradient)
        for parameter, gradient, _ in left_out
        if _paddle.is_strided(gradient) and getattr(parameter, "main_grad", None) is None
    ]
    for parameter, gradient in strided:
        _paddle.set_own_gradient(parameter, _paddle.packed(gradient))
    return bool(strided)
