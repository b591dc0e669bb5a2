"""Listens to Paddle's own optimizers and GradScaler, which know nothing of shards or experts.

Without a clip of ours, these checks stand in front of Paddle's update:

- In the first three steps, the gradients of a sharded model must be equal over `dp`.
- In every step, the gradients of experts and of weights that our pipeline ties must have been
  reduced, and only once.
- No clip of Paddle's, Lamb, LARS or plain GradScaler may decide by one rank's part of the model.
"""

from paddle import nn
from paddle.incubate.optimizer import LarsMomentumOptimizer
from paddle.optimizer import Lamb

from paddle_moe._paddle.callers import find_callers
from paddle_moe._paddle.optimizers import (
    Optimizer,
    ShowsTables,
    has_stepped,
    innermost,
    option_of,
    param_groups,
    parameters_of,
    scheduler_of,
    stepped_parameters,
)
from paddle_moe._paddle.patches import before_paddles_updates, before_setting_rate, before_unscaling
from paddle_moe._paddle.tensors import gradient_of
from paddle_moe._run_settings import InitialValues
from paddle_moe.clip.base import clips_inside
from paddle_moe.comm.deferred_read import FIRST_STEPS
from paddle_moe.layout import records
from paddle_moe.layout.plan import ParallelPlan
from paddle_moe.layout.replica_check import Comparison, find_diverged, squares_of, tolerance_for
from paddle_moe.layout.spec import spec_of
from paddle_moe.layout.topology import Topology
from paddle_moe.reduce import grad_hooks


class ReducesGradients(Optimizer):
    """Identifies an optimizer that makes all ranks skip a step together."""


def watch_steps() -> None:
    before_paddles_updates(_before_update)
    before_unscaling(_before_unscaling)


def watch_rates() -> None:
    before_setting_rate(_before_setting_rate)
    before_paddles_updates(initial_rates)


def initial_rates(optimizer: Optimizer, _is_group: bool = False) -> InitialValues | None:
    """The learning rates that an optimizer began with, or None if it has a scheduler."""
    if "initial_rates" not in vars(optimizer) and scheduler_of(optimizer) is None:
        # Paddle's set_lr leaves no trace, so one that came before our first call is not seen.
        is_certain = not has_stepped(optimizer)
        vars(optimizer)["initial_rates"] = InitialValues(float(optimizer.get_lr()), is_certain)
    return None if scheduler_of(optimizer) is not None else vars(optimizer)["initial_rates"]


def require_whole_norms(optimizer: Optimizer) -> None:
    """Raises if Paddle's clip or optimizer would take the norm of only this rank's part.

    Fleet exchanges those clips for one of its own.
    """
    for group in param_groups(optimizer) or [{}]:
        kind = type(option_of(optimizer, group, "grad_clip"))
        takes_norms = isinstance(optimizer, Lamb | LarsMomentumOptimizer)
        if not takes_norms and kind not in (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm):
            continue
        own = [p for p in parameters_of(optimizer, group) or () if records.read(p).is_on_some_ranks]
        has_shards = any(spec.split or spec.stacked for spec in map(spec_of, own))
        if takes_norms and has_shards:
            raise TypeError(
                f"{type(optimizer).__name__} goes by each weight's norm, and would take that of "
                "this rank's shard. Use AdamW, or a layout that leaves the weights whole."
            )
        if (kind is nn.ClipGradByNorm and has_shards) or (kind is nn.ClipGradByGlobalNorm and own):
            raise TypeError(
                f"Paddle's {kind.__name__} would see only this rank's part of the gradients. "
                "Use paddle_moe.ClipGradByGlobalNorm, or a subclass of it."
            )


def _before_setting_rate(optimizer: Optimizer, value: object) -> None:
    if (initial := initial_rates(optimizer)) is not None and isinstance(value, int | float):
        initial.note(float(value), has_stepped(optimizer))


def _before_update(optimizer: Optimizer, is_group: bool) -> None:
    """Checks all groups once a step. A clip of ours checks the reduction itself."""
    fields, groups = vars(optimizer), len(param_groups(optimizer)) if is_group else 1
    steps, group = divmod(fields.get("updates_seen", 0), groups or 1)
    if group == 0:
        require_whole_norms(optimizer)
        compares = steps < FIRST_STEPS or grad_hooks.are_local
        if (grad_hooks.awaited or compares) and not _has_our_clip(optimizer):
            grad_hooks.require_reduced([each for each, _ in stepped_parameters(optimizer)])
            if compares and not isinstance(optimizer, ShowsTables):
                _require_reduced_over_dp(optimizer)
    fields["updates_seen"] = fields.get("updates_seen", 0) + 1
    grad_hooks.note_step()


def _before_unscaling(optimizer: Optimizer) -> None:
    inner = innermost(optimizer)
    if isinstance(optimizer, ReducesGradients) or not isinstance(inner, Optimizer):
        return
    stepped = (each for each, _ in stepped_parameters(inner))
    if not _has_our_clip(inner) and any(records.read(each).is_on_some_ranks for each in stepped):
        raise ValueError(
            "This GradScaler sees only this rank's part of the gradients, so ranks would skip "
            "steps and lower their scales apart. Use DistributedOptimizer, or give the optimizer "
            "paddle_moe.ClipGradByGlobalNorm, with clip_norm=inf if it is not to clip."
        )
    if not isinstance(inner, ShowsTables):  # its gradients leave `main_grad` now, or stay scaled
        for each, _ in stepped_parameters(inner):
            grad_hooks.missing_gradient(each)


def _has_our_clip(optimizer: Optimizer) -> bool:
    groups = (*param_groups(optimizer), {})
    return any(clips_inside(option_of(optimizer, each, "grad_clip")) for each in groups)


def _require_reduced_over_dp(optimizer: Optimizer) -> None:
    """Compares the gradients of a sharded model's replicas. Fleet's wrappers always reduce."""
    listed = [(each, spec_of(each)) for each, _ in stepped_parameters(optimizer)]
    layout, fleet = next((s.layout for _, s in listed if s.layout), None), find_callers().fleet
    if layout is None or layout.dp == 1 or fleet.dp_ranks or fleet.zero_ranks:
        return
    ranks = layout.dp_group.ranks
    listed = [
        (each, spec)
        for each, spec in listed
        if spec.layout and layout.groups[spec.sum_axis].ranks == ranks and not spec.no_sync
    ]
    plan = ParallelPlan([spec for _, spec in listed], Topology(layout.dp_group))
    squares = squares_of([None if p.stop_gradient else gradient_of(p) for p, _ in listed])
    own = {
        at: Comparison([squares[at]], tuple(zip(ranks)), tolerance_for(each))
        for at, (each, _) in enumerate(listed)
    }
    for found in find_diverged(plan, own, missing_is_zero=False):
        raise RuntimeError(
            f"The gradient of parameter '{found.name}' differs between the data-parallel ranks "
            f"{found.ranks[0]} and {found.ranks[1]}, so its replicas would diverge. Call "
            "paddle_moe.sync_gradients before the step, pass the optimizer to "
            "forward_backward, or use DistributedOptimizer."
        )
