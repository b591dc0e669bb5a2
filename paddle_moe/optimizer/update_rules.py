"""Defines what a step needs to know of an update rule, and the rules of SGD, Adam and AdamW."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_moe import _checks, ops

Option = Callable[[str], Any]  # gives an argument of the optimizer's, as it holds for one group


class Granularity(Enum):
    """Says how much of a weight a rule must see at once."""

    ELEMENT = "element"  # so ZeRO may partition a weight anywhere
    MATRIX = "matrix"  # so ZeRO may too, and the step joins the pieces of each matrix
    TENSOR = "tensor"  # so every rank steps the whole weight, which must not be sharded


class Field(NamedTuple):
    """Describes a state tensor that a rule keeps for each parameter, such as a moment."""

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
    """Holds a group's hyperparameters, in the order that the extension reads.

    For Muon's matrices, the last three are the momentum, Nesterov as 0 or 1, and the extra scale.
    """

    decay: float = 0.0  # decoupled from the gradient
    beta1: float = 0.0
    beta2: float = 0.0
    epsilon: float = 0.0


class Rule:
    """Defines an optimizer's update: by a `kernel` for all tensors at once, or `apply` for one."""

    name = ""  # in checkpoints, if it is not that of its optimizer's Paddle class
    fields: tuple[Field, ...] = ()  # all that any parameter may have
    granularity = Granularity.ELEMENT
    has_compact_masters = False  # for bfloat16 weights
    kernel: ops.UpdateRule | None = None
    op_name = ""  # of its registered op, for static programs
    load_advice = ""  # ends the error for saved state with other fields than a parameter has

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

    def switches_for(self, parameter: Tensor, saved: Iterable[str]) -> bool:
        """Whether a load must `switch` it, since the saved fields are those of its other rule."""
        return False

    def switch(self, parameter: Tensor) -> None:
        """Gives a parameter the other of two rules, as Muon has. The caller replaces its state."""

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


class SGDRule(Rule):
    """Updates by plain SGD, which keeps no state."""

    kernel = ops.UpdateRule.SGD
    op_name = "paddle_moe_sgd"


class AdamRule(Rule):
    """Updates by Adam or AMSGrad, with fp32 or bf16 moments."""

    op_name = "paddle_moe_adam"

    def __init__(self, option: Option) -> None:
        self.has_compact_masters, has_maximum = bool(option("compact_state")), option("amsgrad")
        is_narrow = self.has_compact_masters or bool(option("use_lowprecision_moment"))
        self.kernel = ops.UpdateRule.AMSGRAD if has_maximum else ops.UpdateRule.ADAM
        moments = ("moment1", "moment2", "moment2_max")[: 3 if has_maximum else 2]
        self.fields = tuple(Field(name, is_dithered=is_narrow) for name in moments)
        for name, usual in (("beta1", 0.9), ("beta2", 0.999)):
            # As in Paddle, the power of a beta that is a tensor starts from the usual one.
            start = float(given) if isinstance(given := option(name), numbers.Real) else usual
            self.fields += (Field(f"{name}_pow_acc", start, name, is_scalar=True),)

    def kernel_settings(self, option: Option) -> KernelSettings:
        return KernelSettings(0.0, *numbers_of(option, "beta1", "beta2", "epsilon"))


class AdamWRule(AdamRule):
    """Updates by Adam with decoupled weight decay."""

    op_name = "paddle_moe_adamw"

    def kernel_settings(self, option: Option) -> KernelSettings:
        return KernelSettings(*numbers_of(option, "weight_decay", "beta1", "beta2", "epsilon"))


def numbers_of(option: Option, *names: str) -> list[float]:
    """A group's options as floats. Paddle also takes tensors for some of them."""
    given = zip(names, map(option, names), strict=True)
    return [each if type(each) is float else _checks.real(name, each) for name, each in given]
