"""The gradient clip."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _checks, _paddle, ops
from paddle_moe.clipping import attachment
from paddle_moe.clipping.engine import Engine, Step
from paddle_moe.clipping.roles import Roles
from paddle_moe.clipping.static import StaticClip
from paddle_moe.parallel import marks
from paddle_moe.parallel.collectives import Group
from paddle_moe.parallel.layout import Layout, require_layout
from paddle_moe.parallel.ownership import ByExpertGroup, ByGrid, Ownership

__all__ = ["ClipGradByGlobalNorm", "ClipGradForMOEByGlobalNorm"]

_Optimizer = TypeVar("_Optimizer")
_Pair = tuple[Tensor, Tensor | None]
_SKIP = object()  # true, and not to be mistaken for a flag that GradScaler has set
_ORDERS = {1.0: ops.Order.L1, 2.0: ops.Order.L2, math.inf: ops.Order.MAX}


# Not a subclass of nn.ClipGradByGlobalNorm: fleet swaps those for a clip of its own.
class ClipGradForMOEByGlobalNorm(_paddle.ClipGradBase):
    """Scales gradients in place by `clip_norm / max(norm, clip_norm)`. Pass it as `grad_clip`.

    `norm` is that of the whole, unsharded model, and has the same bits on every rank.

    Args:
        clip_norm: The limit. With inf, the norm is only measured.
        is_expert_param_func: Says whether a parameter is an expert's, in place of its marks.
        moe_group: The ranks that hold different experts, if there is no other parallelism.
        group_name: Kept for Paddle's signature. As there, it has no effect.
        layout: Who holds what. With neither this nor `moe_group`, fleet's topology is used if
            fleet is initialised.
        norm_type: 1, 2 or inf.
        nonfinite: What an inf or NaN in a gradient does, on all ranks together. "skip" leaves out
            the step and warns, "raise" raises FloatingPointError, and "propagate" lets it through.
        label_func: Gives each parameter one of `labels`, for `norms`.
        labels: All that `label_func` can return, in the same order on every rank.

    >>> clip = ClipGradForMOEByGlobalNorm(2.5)
    >>> [(_, gradient)] = clip([(paddle.zeros([2]), paddle.to_tensor([3.0, 4.0]))])
    >>> clip.last_norm, gradient.tolist()
    (5.0, [1.5, 2.0])
    """

    # Auto-parallel sets this, and the groups to reduce over, when it passes slices of flat buffers.
    should_comm_on_shard_dim = False

    def __init__(
        self,
        clip_norm: float,
        is_expert_param_func: Callable[[Tensor], bool] | None = None,
        moe_group: Group | None = None,
        group_name: str = "default_moe_group",
        *,
        layout: Layout | None = None,
        norm_type: float = 2.0,
        nonfinite: Literal["skip", "raise", "propagate"] = "skip",
        label_func: Callable[[Tensor], str] | None = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.clip_norm = clip_norm
        self.group_name = group_name
        self._flagged: Any = None  # the optimizer whose skip flag is still set from the last call
        functions = {"is_expert_param_func": is_expert_param_func, "label_func": label_func}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
        if _checks.real("norm_type", norm_type) not in _ORDERS:
            raise ValueError(f"norm_type is {norm_type}. Use 1, 2 or float('inf').")
        _checks.choice("nonfinite", nonfinite, ("skip", "raise", "propagate"))
        if (label_func is None) != (labels is None):
            raise ValueError(
                "label_func and labels go together: every rank needs the whole list of labels, "
                "even those that none of its own parameters has."
            )
        listed = marks.LABELS if labels is None else _checks.sequence("labels", labels, "strings")
        self._options = (is_expert_param_func, moe_group, layout, float(norm_type))
        roles = Roles(
            tuple(dict.fromkeys(listed)), label_func, is_expert_param_func, nonfinite != "propagate"
        )
        ownership = _ownership(layout, moe_group, is_expert_param_func)
        self._engine = Engine(roles, ownership, _ORDERS[float(norm_type)], nonfinite)
        self._static = StaticClip(self._engine.order, nonfinite)

    def __str__(self) -> str:
        return f"Gradient Clip By GlobalNorm, global_norm={self.clip_norm:f}"

    @property
    def clip_norm(self) -> float:
        """The limit. It can be set between steps."""
        return self._clip_norm

    @clip_norm.setter
    def clip_norm(self, value: float) -> None:
        self._clip_norm = _checks.limit("clip_norm", value)

    @property
    def is_expert_param_func(self) -> Callable[[Tensor], bool] | None:
        return self._options[0]

    @property
    def moe_group(self) -> Group | None:
        return self._options[1]

    @property
    def layout(self) -> Layout | None:
        return self._options[2]

    @property
    def norm_type(self) -> float:
        return self._options[3]

    @property
    def nonfinite(self) -> str:
        return self._engine.nonfinite

    @property
    def last_norm(self) -> float | None:
        """The norm before the last clip, or None before the first. Reading it waits for a GPU."""
        step = self._engine.last
        return self._static.last_norm() if step is None else self._engine.norm_of(step)

    @property
    def norms(self) -> dict[str, float]:
        """`last_norm` by label: dense, expert, gate and norm, or those of `labels`."""
        return self._engine.norms()

    @property
    def skipped_steps(self) -> int:
        """How many steps were left out for a non-finite gradient."""
        return self._engine.skipped_steps() + self._static.skipped_steps()

    @property
    def stat(self) -> dict[str, float]:
        """The last norms under the names that ERNIE's logging callback reads."""
        norms = self.norms
        if not norms:
            return {}
        experts = norms.pop("expert", 0.0)
        return {
            "global_grad_norm": self.last_norm or 0.0,
            "moe_grad_norm": experts,
            "local_grad_norm": float(np.linalg.norm([0, *norms.values()], self.norm_type)),
        }

    def attach(self, optimizer: _Optimizer) -> _Optimizer:
        """Makes an optimizer with parameter groups clip by one norm a step, and returns it.

        An optimizer without a clip gets this one. A group with a clip of its own keeps that.
        """
        inner = _paddle.innermost(optimizer)
        _checks.instance("optimizer", inner, paddle.optimizer.Optimizer, "a Paddle optimizer")
        groups = _paddle.param_groups(inner)
        in_use = [attachment.behind(group.get("grad_clip")) for group in groups]
        current = _paddle.clip_of(inner)
        if current is None and self not in in_use:
            _paddle.set_clip(inner, self)
            for group in groups:
                group["grad_clip"] = group.get("grad_clip") or self
        elif current is not self and self not in in_use:
            raise ValueError(
                f"The optimizer already has another grad_clip, a {type(current).__name__}. "
                "Make it with grad_clip set to this clip."
            )
        attachment.attach(self, groups)
        return optimizer

    @staticmethod
    def get_l2_norm_pow(
        params_grads: Iterable[_Pair], sum_dtype: str | None = None
    ) -> tuple[Tensor, str] | tuple[None, None]:
        """This rank's sum of squares and its dtype, or (None, None) if there is no gradient.

        As in Paddle, the dtype is float32 unless a gradient or `sum_dtype` is float64. With no
        `sum_dtype`, a sum that float32 cannot hold is float64 too.
        """
        if sum_dtype is not None:
            _checks.choice("sum_dtype", sum_dtype, ("float32", "float64"))
        pairs = _checks.sequence("params_grads", params_grads, of="(parameter, gradient) pairs")
        for pair in pairs:
            _checks.instance("Each of params_grads", pair, tuple | list, "a pair")
        gradients = [
            _paddle.merged_rows(g) if isinstance(g, Tensor) and g.is_selected_rows() else g
            for p, g in pairs
            if g is not None and marks.read(p).clipped
        ]
        if not gradients:
            return None, None
        total = ops.squared_l2_norm(gradients).reshape([1])
        wide = sum_dtype == "float64" or any(g.dtype == paddle.float64 for g in gradients)
        if not wide and sum_dtype is None:
            value = total.item()
            wide = 0 < value < 2.0**-126 or 2.0**127 < value < math.inf
        return (total, "float64") if wide else (total.astype("float32"), "float32")

    def _dygraph_clip(self, params_grads: Iterable[_Pair]) -> list[_Pair]:
        pairs: Any = params_grads
        if type(pairs) is not list:  # copying a long list would cost a tenth of the whole call
            pairs = _checks.sequence("params_grads", pairs, of="(parameter, gradient) pairs")
        if (optimizer := _paddle.optimizer_clipping_by_group()) is not None:
            members = attachment.attach(self, _paddle.param_groups(optimizer))
            if len(members) > 1:
                warnings.warn(
                    "The optimizer calls the clip once for each parameter group, which gives each "
                    "group its own norm. The clip has attached itself to use one norm. Call "
                    "clip.attach(optimizer) after making the optimizer, to not rely on this.",
                    stacklevel=2,
                )
                return members[0]["grad_clip"](pairs)
        return self._pairs_to_apply(pairs, self._run([pairs], ops.Source.PAIRS, scale=True))

    def _pir_clip(self, params_grads: Iterable[_Pair]) -> list[_Pair]:
        pairs = list(params_grads)
        by_placement = any(g is not None and g.is_dist() for _, g in pairs)
        given = self.layout is not None or self.moe_group is not None
        needs_ranks = self._engine.ownership_now().group is not None
        if self.should_comm_on_shard_dim or (needs_ranks and (given or not by_placement)):
            raise NotImplementedError(
                "In a static program the clip follows DistTensor placements only, and not "
                "a layout, a moe_group, fleet or fused sharding buffers. Use eager mode for those."
            )
        return self._static.build(pairs, self._clip_norm)

    def _static_clip(self, params_grads: Iterable[_Pair]) -> list[_Pair]:
        raise NotImplementedError(
            "paddle_moe's clip does not support Paddle's old static graphs. "
            "Use eager mode, or PIR, which is the default from Paddle 3.0 on."
        )

    def _run(self, groups: list[list[Any]], source: ops.Source, scale: bool) -> Step:
        if self.should_comm_on_shard_dim:
            if hasattr(self, "mp_group"):
                raise NotImplementedError(
                    "Tensor fusion in dist.shard_optimizer hides which weights are split over "
                    "'mp', so replicated ones would count several times. Turn tensor fusion off."
                )
            self._engine.use_slices_of(getattr(self, "sharding_group", None) or self.fsdp_group)
        step = self._engine.run(groups, source, self._clip_norm, scale)
        if "_global_norm" in self.__dict__:
            square = step.verdict[:1] ** 2
            self._global_norm(square, paddle.zeros_like(square))
        return step

    def _global_norm(self, *squares: Tensor) -> None:
        """PaddleFormers' trainer wraps this, and logs the root of the sum of its arguments."""

    def _pairs_to_apply(self, pairs: list[_Pair], step: Step) -> list[_Pair]:
        if step.reduced:
            pairs = [(p, step.reduced.pop(id(p), g)) for p, g in pairs]
        if self._flagged is not None and _paddle.skip_flag(self._flagged) is _SKIP:
            _paddle.set_skip_flag(self._flagged, None)
        self._flagged = None
        if self._engine.is_skipped(step):
            if not _paddle.fails_on_no_gradients(optimizer := _paddle.calling_optimizer()):
                return []  # which makes Paddle leave out the whole update, weight decay included
            _paddle.set_skip_flag(optimizer, _SKIP)
            self._flagged = optimizer
        return [pair for pair in pairs if pair[1] is not None] if step.missing else pairs


ClipGradByGlobalNorm = ClipGradForMOEByGlobalNorm


def _ownership(
    layout: Layout | None, moe_group: Group | None, is_expert_param_func: object
) -> Ownership | None:
    if layout is not None and moe_group is not None:
        raise ValueError("Both layout and moe_group are given. Keep layout, which has ep_group.")
    if layout is not None:
        require_layout(layout)
        return ByGrid(layout._grid)
    if moe_group is None:
        return None
    _checks.instance("moe_group", moe_group, Group, "a paddle.distributed group")
    if moe_group.nranks == 1:
        return Ownership()
    if is_expert_param_func is None:
        raise ValueError(
            f"moe_group has {moe_group.nranks} ranks, but is_expert_param_func is None. Pass a "
            "function that says which parameters are experts', or use layout= and marks."
        )
    if moe_group.rank < 0:
        raise ValueError(
            f"moe_group has the ranks {moe_group.ranks}, without this one. "
            "Give each rank the group that it belongs to."
        )
    return ByExpertGroup(moe_group)
