"""Reads an optimizer's parameter groups and settings for a step."""

from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

from paddle import Tensor
from paddle.regularizer import L1Decay, L2Decay

from paddle_moe import _checks
from paddle_moe._paddle.optimizers import (
    Optimizer,
    ParamGroup,
    coefficient_of,
    option_of,
    options_of,
    param_groups,
    parameters_of,
)
from paddle_moe.clip.base import behind
from paddle_moe.clip.context import Pair
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.state import Fields
from paddle_moe.optimizer.update_rules import Option

_OWN_OPTIONS = ("lr_ratio", "apply_decay_param_fun", "multi_precision")  # that no group may set
KERNEL_FIELDS = ("master", "moment1", "moment2", "moment2_max", "beta1_pow_acc", "beta2_pow_acc")


class ParamOptions(NamedTuple):
    """Says how to update one parameter. The extension caches it until the parameter changes."""

    state: tuple[Tensor | None, ...]  # in the order of KERNEL_FIELDS
    watched: object  # a dict whose changes outdate this
    rate_scale: float
    l1: float
    l2: float
    decays: bool
    clipped: bool
    follows_weight: bool  # whether overwriting the parameter also resets its master weight
    begin: int  # of the weight's elements that the state is for; with `end`, 0 for all
    end: int
    matrix: int = -1  # its number, if Muon's passes step it


class StepInputs:
    """Holds an optimizer's parameter groups and settings, as they are at the start of a step.

    Args:
        group: The one group to step, with `pairs`, if a caller has collected those.
        freed: The names of the parameters for which only the master weight has a value.
        by_paddles_pass: Whether a subclass has hooked into Paddle's update of each tensor.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        group: ParamGroup | None = None,
        pairs: list[Pair] | None = None,
        freed: frozenset[str] = frozenset(),
        by_paddles_pass: bool = False,
    ) -> None:
        self.optimizer, self.pairs, self.freed = optimizer, pairs, freed
        self.groups = (param_groups(optimizer) or [{}]) if group is None else [group]
        self.by_paddles_pass = by_paddles_pass
        self.parameters_of = partial(parameters_of, optimizer)
        self.lr_ratio, self.decay_function, has_masters = options_of(optimizer, _OWN_OPTIONS)
        # What a ParamOptions depends on, besides the parameter and its state.
        self.signature = (
            optimizer.regularization,
            freed,
            self.lr_ratio,
            self.decay_function,
            has_masters,
        )
        self.by_clip: dict[Any, list[ParamGroup]] = {}
        for each in self.groups:
            self.by_clip.setdefault(behind(option_of(optimizer, each, "grad_clip")), []).append(
                each
            )

    @property
    def rate(self) -> float:
        return float(self.optimizer.get_lr())

    @cached_property
    def parameters(self) -> list[Tensor]:
        return list(chain.from_iterable(map(self.parameters_of, self.groups)))

    def option(self, group: ParamGroup) -> Option:
        return partial(option_of, self.optimizer, group)

    def regularizer_of(self, parameter: Tensor) -> Any:
        own = getattr(parameter, "regularizer", None)
        return self.optimizer.regularization if own is None else own

    def fits_a_kernel(self, parameter: Tensor) -> bool:
        regularizer = self.regularizer_of(parameter)
        is_known = regularizer is None or type(regularizer) in (L1Decay, L2Decay)
        is_plain = not parameter.is_dist() and not isinstance(_own_rate(parameter), Tensor)
        return is_known and is_plain and not self.by_paddles_pass

    def rate_ratio(self, parameter: Tensor) -> float:
        return 1.0 if self.lr_ratio is None else _checks.real("lr_ratio", self.lr_ratio(parameter))

    def decays(self, parameter: Tensor) -> bool:
        return self.decay_function is None or bool(self.decay_function(parameter.name))

    def options_of(
        self, parameter: Tensor, fields: Fields, span: range | None = None, regularizes: bool = True
    ) -> ParamOptions:
        own_rate, regularizer = _own_rate(parameter), regularizes and self.regularizer_of(parameter)
        if isinstance(own_rate, Tensor):  # which Paddle takes for the rate itself, not a multiple
            own_rate = own_rate.item() / (self.rate or 1.0)
        return ParamOptions(
            tuple(map(fields.get, KERNEL_FIELDS)),
            watched=getattr(parameter, "optimize_attr", None),
            rate_scale=float(own_rate) * self.rate_ratio(parameter),
            l1=coefficient_of(regularizer) if isinstance(regularizer, L1Decay) else 0.0,
            l2=coefficient_of(regularizer) if isinstance(regularizer, L2Decay) else 0.0,
            decays=self.decays(parameter),
            clipped=spec_of(parameter).clipped,
            follows_weight=parameter.name not in self.freed,
            begin=0 if span is None else span.start,
            end=0 if span is None else span.stop,
        )


def _own_rate(parameter: Tensor) -> Any:
    return (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0)
