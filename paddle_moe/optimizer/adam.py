"""All that is particular to Adam and AdamW."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _checks, _paddle, ops
from paddle_moe._paddle import ParamGroup
from paddle_moe.layout.names import name_of
from paddle_moe.optimizer import state
from paddle_moe.optimizer.method import GroupSettings, Method

_POWERS = ("beta1_pow_acc", "beta2_pow_acc")


class AdamMethod(Method):
    op_name = "paddle_moe_adam"

    def rule(self, optimizer: Any) -> ops.UpdateRule:
        has_maximum = _paddle.option(optimizer, {}, "amsgrad")
        return ops.UpdateRule.AMSGRAD if has_maximum else ops.UpdateRule.ADAM

    def settings(self, optimizer: Any, group: ParamGroup) -> GroupSettings:
        names = ("beta1", "beta2", "epsilon")
        return GroupSettings(0.0, *(_number(optimizer, group, name) for name in names))

    def dtype_of_state(self, field: str, dtype: Any) -> Any:
        is_too_coarse = field in _POWERS and dtype in _paddle.HALF_TYPES  # 0.999 is 1 in bfloat16
        return paddle.float32 if is_too_coarse else dtype

    def place_state(self, optimizer: Any, parameter: Tensor) -> None:
        """Paddle keeps the beta powers on the host, where a GPU could not hold them still."""
        if parameter.is_dist() or (device := _paddle.device_of(parameter)) == _paddle.HOST:
            return
        own = state.of(optimizer, parameter)
        for field in _POWERS:
            power = getattr(own, field)
            if (moved := _paddle.on_device(power, device)) is not power:
                state.replace(optimizer, parameter, field, moved)

    def check_sparse(self, optimizer: Any, parameter: Tensor) -> None:
        regularized = optimizer.regularization is not None
        if regularized or state.rate_ratio(optimizer, parameter) != 1:
            option = "weight_decay" if regularized else "lr_ratio"
            raise RuntimeError(
                f"Parameter '{name_of(parameter)}' has a sparse gradient, for which Paddle's Adam "
                f"has no {option}. Leave out {option}, or use sparse=False."
            )

    def update_sparse(self, optimizer: Any, block: Any, param_and_grad: Any) -> None:
        _paddle.run_stock_update(paddle.optimizer.Adam, optimizer, block, param_and_grad)


class AdamWMethod(AdamMethod):
    """Paddle's AdamW kernel misreads a sparse gradient as a dense one. Its Adam does not."""

    op_name = "paddle_moe_adamw"

    def settings(self, optimizer: Any, group: ParamGroup) -> GroupSettings:
        decay = _number(optimizer, group, "weight_decay")
        return super().settings(optimizer, group)._replace(decay=decay)

    def takes_sparse(self, optimizer: Any, group: ParamGroup) -> bool:
        return bool(_paddle.option(optimizer, group, "lazy_mode"))

    def update_sparse(self, optimizer: Any, block: Any, param_and_grad: Any) -> None:
        group, parameter, _ = state.unpack(param_and_grad)
        own = state.of(optimizer, parameter)
        options = state.options_for(optimizer, parameter, own, regularizer=None)
        decay = options.decays * self.settings(optimizer, group).decay
        weights = [each for each in (parameter, own.master) if each is not None]
        ops.scale_(weights, 1 - optimizer.get_lr() * options.rate_scale * decay)
        super().update_sparse(optimizer, block, param_and_grad)


def _number(optimizer: Any, group: ParamGroup, name: str) -> float:
    return _checks.real(name, _paddle.option(optimizer, group, name))
