"""What a step is told: the groups and settings of the optimizer in front of it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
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
    param_groups,
    parameters_of,
)
from paddle_moe.clip import attachment
from paddle_moe.clip.gradients import Pair
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.rules.rule import Option
from paddle_moe.optimizer.state import Fields

KERNEL_FIELDS = ("master", "moment1", "moment2", "moment2_max", "beta1_pow_acc", "beta2_pow_acc")


class Treatment(NamedTuple):
    """How to update one parameter. The extension keeps it until the parameter changes."""

    state: tuple[Tensor | None, ...]  # in the order of KERNEL_FIELDS
    watched: object  # a dict whose changes outdate this
    rate_scale: float
    l1: float
    l2: float
    decays: bool
    clipped: bool
    weight_leads: bool  # whether a weight that was set by hand outweighs its master
    begin: int  # of the weight's elements that the state is for; with `end`, 0 for all
    end: int
    matrix: int = -1  # its number, if Muon's passes step it


@dataclass(frozen=True)
class Job:
    optimizer: Optimizer
    groups: list[ParamGroup]
    pairs: list[Pair] | None = None  # of the one group, if a caller has collected them
    emptied: frozenset[str] = frozenset()  # the parameters for which only the master has a value
    by_paddles_pass: bool = False  # for all tensors, as a subclass has hooked into it

    @classmethod
    def of(cls, optimizer: Optimizer, by_paddles_pass: bool = False) -> "Job":
        groups = param_groups(optimizer) or [{}]
        return cls(optimizer, groups, by_paddles_pass=by_paddles_pass)

    @property
    def rate(self) -> float:
        return float(self.optimizer.get_lr())

    @property
    def signature(self) -> tuple[object, ...]:
        """What a Treatment depends on, besides the parameter and its state."""
        names = ("lr_ratio", "apply_decay_param_fun", "multi_precision")
        return self.optimizer.regularization, self.emptied, *map(self.option({}), names)

    def option(self, group: ParamGroup) -> Option:
        return partial(option_of, self.optimizer, group)

    def parameters_of(self, group: ParamGroup) -> list[Tensor]:
        return parameters_of(self.optimizer, group)

    def parameters(self) -> list[Tensor]:
        return list(chain.from_iterable(map(self.parameters_of, self.groups)))

    def by_clip(self) -> dict[Any, list[ParamGroup]]:
        found = defaultdict(list)
        for group in self.groups:
            found[attachment.behind(self.option(group)("grad_clip"))].append(group)
        return found

    def regularizer_of(self, parameter: Tensor) -> Any:
        own = getattr(parameter, "regularizer", None)
        return self.optimizer.regularization if own is None else own

    def fits_a_kernel(self, parameter: Tensor) -> bool:
        regularizer = self.regularizer_of(parameter)
        is_known = regularizer is None or type(regularizer) in (L1Decay, L2Decay)
        is_plain = not parameter.is_dist() and not isinstance(_own_rate(parameter), Tensor)
        return is_known and is_plain and not self.by_paddles_pass

    def rate_ratio(self, parameter: Tensor) -> float:
        lr_ratio = self.option({})("lr_ratio")
        return 1.0 if lr_ratio is None else _checks.real("lr_ratio", lr_ratio(parameter))

    def has_other_ratios(self, earlier: Iterable[tuple[Tensor, float]]) -> bool:
        """Whether `lr_ratio`, which may follow a schedule, has changed an answer."""
        lr_ratio = self.option({})("lr_ratio")
        return any(lr_ratio(parameter) != ratio for parameter, ratio in earlier)

    def decays(self, parameter: Tensor) -> bool:
        chooses = self.option({})("apply_decay_param_fun")
        return chooses is None or bool(chooses(parameter.name))

    def treatment(
        self, parameter: Tensor, fields: Fields, span: range | None = None, regularizes: bool = True
    ) -> Treatment:
        own_rate, regularizer = _own_rate(parameter), regularizes and self.regularizer_of(parameter)
        if isinstance(own_rate, Tensor):  # which Paddle takes for the rate itself, not a multiple
            own_rate = own_rate.item() / (self.rate or 1.0)
        return Treatment(
            tuple(map(fields.get, KERNEL_FIELDS)),
            watched=getattr(parameter, "optimize_attr", None),
            rate_scale=float(own_rate) * self.rate_ratio(parameter),
            l1=coefficient_of(regularizer) if isinstance(regularizer, L1Decay) else 0.0,
            l2=coefficient_of(regularizer) if isinstance(regularizer, L2Decay) else 0.0,
            decays=self.decays(parameter),
            clipped=spec_of(parameter).clipped,
            weight_leads=parameter.name not in self.emptied,
            begin=0 if span is None else span.start,
            end=0 if span is None else span.stop,
        )


def _own_rate(parameter: Tensor) -> Any:
    return (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0)
