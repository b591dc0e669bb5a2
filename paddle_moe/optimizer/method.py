"""What the ways through a step need to know of an update method. As it stands, this is SGD."""

from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe._paddle import ParamGroup


class GroupSettings(NamedTuple):
    """In the order that the extension reads."""

    decay: float = 0.0  # decoupled from the gradient
    beta1: float = 0.0
    beta2: float = 0.0
    epsilon: float = 0.0


class Method:
    op_name = "paddle_moe_sgd"

    def rule(self, optimizer: Any) -> ops.UpdateRule:
        return ops.UpdateRule.SGD

    def settings(self, optimizer: Any, group: ParamGroup) -> GroupSettings:
        return GroupSettings()

    def dtype_of_state(self, field: str, dtype: Any) -> Any:
        """In place of the one that Paddle asks for."""
        return dtype

    def place_state(self, optimizer: Any, parameter: Tensor) -> None:
        """Moves what Paddle has made on the wrong device."""

    def check_sparse(self, optimizer: Any, parameter: Tensor) -> None:
        """Raises if a sparse gradient cannot be stepped with these options."""

    def takes_sparse(self, optimizer: Any, group: ParamGroup) -> bool:
        """If not, the gradient is made dense."""
        return True

    def update_sparse(self, optimizer: Any, block: Any, param_and_grad: Any) -> None:
        _paddle.run_stock_update(paddle.optimizer.SGD, optimizer, block, param_and_grad)
