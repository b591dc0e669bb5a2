"""Validates and holds the arguments of a clip that never change."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from paddle import Tensor

from paddle_moe import _checks, ops
from paddle_moe.adaptive import SkipSpikes
from paddle_moe.clip import adaptive_state
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.layout.spec import LABELS, Spec, spec_of

_ORDERS = {1.0: ops.Order.L1, 2.0: ops.Order.L2, math.inf: ops.Order.MAX}


@dataclass
class ClipOptions:
    """Holds the validated arguments of ClipGradByGlobalNorm, and what follows from them."""

    is_expert_param_func: Callable[[Tensor], bool] | None = None
    moe_group: Group | None = None
    layout: Layout | None = None
    norm_type: float = 2.0
    nonfinite: str = "skip"
    label_func: Callable[[Tensor], str] | None = None
    labels: Any = None
    verify: bool | None = None
    exact: bool = False
    adaptive: Any = ()

    def __post_init__(self) -> None:
        for name in ("is_expert_param_func", "label_func"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
        if (norm_type := _checks.real("norm_type", self.norm_type)) not in _ORDERS:
            raise ValueError(f"norm_type is {norm_type:g}. Use 1, 2 or float('inf').")
        self.norm_type = norm_type
        _checks.choice("nonfinite", self.nonfinite, ("skip", "raise", "propagate"))
        self.verify = None if self.verify is None else _checks.flag("verify", self.verify)
        self.exact = _checks.flag("exact", self.exact)
        self.adaptive = adaptive_state.checked(self.adaptive)
        if (self.label_func is None) != (self.labels is None):
            raise ValueError(
                "label_func and labels go together: every rank needs the whole list of labels, "
                "even those that none of its own parameters has."
            )
        listed = LABELS if self.labels is None else self.labels
        self.order, self.skips_nonfinite = _ORDERS[norm_type], self.nonfinite != "propagate"
        self.takes_digits = self.exact and self.order != ops.Order.MAX  # which is exact as it is
        skips_spikes = any(isinstance(rule, SkipSpikes) for rule in self.adaptive)
        self.skips_steps = self.nonfinite == "skip" or skips_spikes  # without raising
        self.labels = tuple(dict.fromkeys(_checks.sequence("labels", listed, "strings")))
        if self.layout is not None and self.moe_group is not None:
            raise ValueError(
                "Both layout and moe_group are given. Keep layout, which has ep_group."
            )
        if self.layout is not None:
            require_layout(self.layout)
        if self.moe_group is not None:
            _checks.instance("moe_group", self.moe_group, Group, "a paddle.distributed group")
            if self.moe_group.nranks > 1 and self.moe_group.rank < 0:
                raise ValueError(
                    f"moe_group has the ranks {self.moe_group.ranks}, without this one. "
                    "Give each rank the group that it belongs to."
                )

    @property
    def specifies_ranks(self) -> bool:
        return self.layout is not None or self.moe_group is not None

    def spec_of(self, parameter: Any) -> Spec:
        """The parameter's spec, with the answer of `is_expert_param_func` if there is one."""
        spec, is_expert = spec_of(parameter), self.is_expert_param_func
        return spec if is_expert is None else replace(spec, expert=bool(is_expert(parameter)))

    def of_ranks(self) -> "ClipOptions":
        """Returns only the options that say which ranks hold which parameters."""
        return ClipOptions(
            self.is_expert_param_func, self.moe_group, self.layout, verify=self.verify
        )

    def to_compare(self) -> dict[str, str]:
        """Returns the options that must be the same on all ranks, as text."""
        names = ("norm_type", "nonfinite", "verify", "exact", "adaptive")
        shared = {name: repr(getattr(self, name)) for name in names}
        return shared | {"labels": repr(self.labels if self.label_func else None)}
