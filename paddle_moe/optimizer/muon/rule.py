"""Defines Muon's update rule and its settings: Muon for matrices, and AdamW for all else."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe.optimizer.muon.choice import RuleChoice
from paddle_moe.optimizer.update_rules import (
    AdamWRule,
    Field,
    Granularity,
    KernelSettings,
    Option,
    numbers_of,
)

Coefficients = tuple[tuple[float, ...], ...]  # a, b and c of each iteration

COEFFICIENTS: dict[str, Coefficients] = {
    "simple": ((3.4445, -4.7750, 2.0315),),
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "polar_express": (
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
    ),
}
_MATMUL_TYPES = ("float32", "bfloat16", "float16")
_MOST_STEPS = 100


class NewtonSchulzOptions(NamedTuple):
    """Says how a group's weights are divided into matrices, orthogonalised and scaled."""

    coefficients: Coefficients
    matmul_dtype: str | None
    version: int
    by_head: bool

    @classmethod
    def of(cls, option: Option) -> "NewtonSchulzOptions":
        dtype, mode = option("ns_matmul_dtype"), option("muon_qkv_update_mode")
        if dtype is not None:
            named = (name for name in _MATMUL_TYPES if dtype is getattr(paddle, name))
            dtype = _checks.choice("ns_matmul_dtype", next(named, dtype), _MATMUL_TYPES)
        version = _checks.integer("muon_version", option("muon_version"))
        mode = _checks.choice("muon_qkv_update_mode", mode, ("split_qkv", "split_head"))
        version = _checks.at_most("muon_version", version, 3)
        return cls(_coefficients(option), dtype, version, mode == "split_head")

    def scale(self, inputs: int, outputs: int) -> float:
        ratio = outputs / inputs
        return math.sqrt((max(1, ratio), ratio, max(inputs, outputs))[self.version - 1])


class MuonRule(AdamWRule):
    """Gives matrices Muon's state and settings, and all other weights AdamW's."""

    name = "Muon"
    granularity = Granularity.MATRIX
    load_advice = (
        ' If "use_muon" or muon_exclude_patterns asks for another rule than the weight was saved '
        "with, leave that out, and it keeps the saved rule."
    )

    def __init__(self, option: Option) -> None:
        super().__init__(option)
        self.choice = RuleChoice()
        # The names are Adam's, which trainers know. From 0, the power only counts for the dither.
        self._of_matrices = self.fields[0], Field("beta1_pow_acc", is_scalar=True)

    def matrix_number(self, parameter: Tensor) -> int:
        return self.choice.number_of(parameter)

    def fields_of(self, parameter: Tensor) -> tuple[Field, ...]:
        return self.fields if self.matrix_number(parameter) < 0 else self._of_matrices

    def switches_for(self, parameter: Tensor, saved: Iterable[str]) -> bool:
        other = self._of_matrices if self.matrix_number(parameter) < 0 else self.fields
        is_of_other = set(saved) - {"master"} == {each.name for each in other}
        return is_of_other and self.choice.may_switch(parameter)

    def switch(self, parameter: Tensor) -> None:
        self.choice.switch(parameter)

    def settings_of(self, options: Sequence[Option]) -> list[KernelSettings]:
        return [*super().settings_of(options), *map(_matrix_settings, options)]


def _matrix_settings(option: Option) -> KernelSettings:
    names = ("weight_decay", "momentum", "muon_extra_scale_factor")
    decay, momentum, scale = numbers_of(option, *names)
    if not 0 <= momentum < 1:
        raise ValueError(f"momentum is {momentum}. It must be at least 0, and under 1.")
    if not 0 <= scale < math.inf:
        raise ValueError(f"muon_extra_scale_factor is {scale}. It must be finite, and 0 or more.")
    return KernelSettings(decay, momentum, _checks.flag("nesterov", option("nesterov")), scale)


def _coefficients(option: Option) -> Coefficients:
    """One triple for each step. The last stands for any further ones."""
    steps = _checks.at_most(
        "ns_steps", _checks.integer("ns_steps", option("ns_steps")), _MOST_STEPS
    )
    kind = _checks.choice("ns_coeff_type", option("ns_coeff_type"), (*COEFFICIENTS, "custom"))
    if (given := option("ns_coeffs")) is None and kind != "custom":
        triples = COEFFICIENTS[kind]
    else:
        try:
            array = np.atleast_2d(np.asarray(given, np.float64))
        except (TypeError, ValueError):
            array = np.empty(0)
        if array.shape[1:] != (3,) or not array.size or not np.isfinite(array).all():
            raise ValueError("ns_coeffs must be a list of (a, b, c), one for each iteration.")
        triples = tuple(map(tuple, array.tolist()))
    return tuple(triples[min(step, len(triples) - 1)] for step in range(steps))
