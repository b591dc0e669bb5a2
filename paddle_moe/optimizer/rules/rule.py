"""What the step needs to know of an update rule."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_moe import ops

Option = Callable[[str], Any]  # gives an argument of the optimizer's, as it holds for one group


class Extent(Enum):
    ELEMENT = "element"  # so ZeRO may slice a weight anywhere
    MATRIX = "matrix"  # so ZeRO may too, and the step joins the pieces of each matrix
    TENSOR = "tensor"  # so every rank steps the whole weight, which must not be cut


class Field(NamedTuple):
    """A tensor that a rule keeps for each parameter: in float32, or beside float64 in that."""

    name: str
    start: float = 0.0
    start_option: str = ""  # a group's option that takes the place of `start`
    is_scalar: bool = False  # or it has a value for each element of the weight
    is_dithered: bool = False  # so kept in bfloat16, which the kernel rounds stochastically

    def dtype_beside(self, weight_dtype: Any) -> Any:
        if weight_dtype == paddle.float64:
            return paddle.float64
        return paddle.bfloat16 if self.is_dithered else paddle.float32


class KernelSettings(NamedTuple):
    """A group's settings, in the order that the extension reads.

    For Muon's matrices, the last three are the momentum, Nesterov as 0 or 1, and the extra scale.
    """

    decay: float = 0.0  # decoupled from the gradient
    beta1: float = 0.0
    beta2: float = 0.0
    epsilon: float = 0.0


class Rule:
    """A rule has a `kernel` for all tensors at once, or else gives `apply` for one."""

    name = ""  # in checkpoints, if it is not that of its front's Paddle class
    fields: tuple[Field, ...] = ()  # all that any parameter may have
    smallest_piece = Extent.ELEMENT
    has_compact_masters = False  # for bfloat16 weights
    kernel: ops.UpdateRule | None = None
    op_name = ""  # of its registered op, for static programs

    @property
    def is_dithered(self) -> bool:
        return any(each.is_dithered for each in self.fields)

    def kernel_settings(self, option: Option) -> KernelSettings:
        return KernelSettings()

    def settings_of(self, options: Sequence[Option]) -> list[KernelSettings]:
        """What the kernel needs for these groups."""
        return list(map(self.kernel_settings, options))

    def fields_of(self, parameter: Tensor) -> tuple[Field, ...]:
        return self.fields

    def matrix_number(self, parameter: Tensor) -> int:
        """Its place among the parameters that are stepped as whole matrices, or -1."""
        return -1

    def apply(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: Mapping[str, Tensor],
        rate: float,
        option: Option,
    ) -> None:
        """Changes `weight` and `state` in place. All have one type, and under ZeRO are flat."""
        raise NotImplementedError(f"{type(self).__name__} has neither a kernel nor apply().")
