"""Refuses steps in which each rank would decide by its own part of the model."""

from collections.abc import Iterable

from paddle import Tensor, nn
from paddle.incubate.optimizer import LarsMomentumOptimizer
from paddle.optimizer import Lamb

from paddle_moe import ops
from paddle_moe._by_parameter import ByParameter
from paddle_moe._paddle.declarations import nested
from paddle_moe._paddle.optimizers import (
    ClipGradBase,
    Optimizer,
    innermost,
    option_of,
    param_groups,
    parameters_of,
    stepped_parameters,
)
from paddle_moe._paddle.patches import before_stock_steps, before_stock_updates, before_unscaling
from paddle_moe._paddle.tensors import gradient_of, has_float_values
from paddle_moe.comm import collectives
from paddle_moe.comm.late import FIRST_STEPS
from paddle_moe.interop import calls
from paddle_moe.layout import agreement
from paddle_moe.layout.grid import Grid
from paddle_moe.layout.spec import spec_of

_parts: ByParameter[bool] = ByParameter()  # that only some ranks hold, and whether it is a shard


def watch(parameters: Iterable[Tensor], grid: Grid) -> None:
    """Notes those of the parameters that differ between the ranks of this grid."""
    for each in () if grid.is_pure_data_parallel else parameters:
        if grid.degree((spec := spec_of(each)).copies_axis) < len(grid.places):
            _parts.put(each, spec.split or spec.stacked)
            before_stock_updates(require_whole_norms)
            before_unscaling(_require_shared_overflow)


def watch_replicas(grid: Grid) -> None:
    """Has Paddle's optimizers check, in their first steps, that gradients have been reduced."""
    if grid.degree("dp") > 1:
        before_stock_steps(_require_reduced_over_dp)


def _require_reduced_over_dp(optimizer: Optimizer) -> None:
    """Our clip and optimizers make this check themselves, and fleet's wrappers always reduce."""
    if vars(optimizer).get("checked_steps", 0) >= FIRST_STEPS or hasattr(optimizer, "rule_state"):
        return
    specs = [(each, spec_of(each)) for each, _ in stepped_parameters(optimizer)]
    layout, wrappers = next((s.layout for _, s in specs if s.layout), None), calls.fleet_wrappers()
    if layout is None or has_our_clip(optimizer) or wrappers.averages_over or wrappers.zero_over:
        vars(optimizer)["checked_steps"] = FIRST_STEPS
        return
    group, own = layout.dp_group, {}
    for parameter, spec in specs:
        if spec.layout and layout.groups[spec.sum_axis].ranks == group.ranks and not spec.no_sync:
            gradient = None if parameter.stop_gradient else gradient_of(parameter)
            squares = ops.squared_l2_norm([gradient]).item() if has_float_values(gradient) else 0.0
            own[spec.name] = squares, agreement.tolerance_for(parameter)
    (_, first), *others = collectives.all_gather_distinct(own, group)
    for (rank, *_), theirs in others:
        for name in filter(theirs.__contains__, first):
            (ours, tolerance), other = first[name], theirs[name][0]
            if abs(ours - other) > tolerance * min(ours, other):
                raise RuntimeError(
                    f"The gradient of parameter '{name}' differs between the data-parallel ranks "
                    f"{group.ranks[0]} and {rank}, so its replicas would diverge. Call "
                    "paddle_moe.sync_gradients before the step, pass the optimizer to "
                    "forward_backward, or use DistributedOptimizer."
                )
    vars(optimizer)["checked_steps"] = vars(optimizer).get("checked_steps", 0) + 1


def has_our_clip(optimizer: Optimizer) -> bool:
    outer = (option_of(optimizer, each, "grad_clip") for each in (*param_groups(optimizer), {}))
    clips = (clip for each in outer for clip in nested(each, ClipGradBase, "").values())
    return any(hasattr(each, "verdict_for") for each in clips)


def require_whole_norms(optimizer: Optimizer) -> None:
    """Refuses Paddle's clips and optimizers that take norms. Fleet exchanges the clips itself."""
    for group in param_groups(optimizer) or [{}]:
        own = parameters_of(optimizer, group) or ()
        if isinstance(optimizer, Lamb | LarsMomentumOptimizer) and any(map(_parts.get, own)):
            raise TypeError(
                f"{type(optimizer).__name__} goes by each weight's norm, and would take that of "
                "this rank's shard. Use AdamW, or a layout that leaves the weights whole."
            )
        kind = type(option_of(optimizer, group, "grad_clip"))
        if kind in (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm):
            found = set(map(_parts.get, own)) - {None}
            if any(found) or (found and kind is nn.ClipGradByGlobalNorm):
                raise TypeError(
                    f"Paddle's {kind.__name__} would see only this rank's part of the gradients. "
                    "Use paddle_moe.ClipGradByGlobalNorm, or a subclass of it."
                )


def _require_shared_overflow(optimizer: Optimizer) -> None:
    inner = innermost(optimizer)
    if hasattr(optimizer, "no_sync") or not isinstance(inner, Optimizer) or has_our_clip(inner):
        return
    if any(_parts.get(each) is not None for each, _ in stepped_parameters(inner)):
        raise ValueError(
            "This GradScaler sees only this rank's part of the gradients, so ranks would skip "
            "steps and lower their scales apart. Use DistributedOptimizer, or give the optimizer "
            "paddle_moe.ClipGradByGlobalNorm, with a limit of inf if it is not to clip."
        )
