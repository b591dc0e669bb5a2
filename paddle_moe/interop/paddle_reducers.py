"""Adapts to Paddle's own gradient reducers: DataParallel, fleet's optimizers and its pipeline.

Two kinds of gradient escape those without a sign, so hooks keep them in reach:

- A weight that is used transposed gets a strided gradient. DataParallel, and fleet's sum of tied
  weights, reduce a copy of that.
- After `clear_grad`, backward makes a new gradient. Fleet's `split_param` and `tensor_fusion` go
  on reducing the zeros in their flat buffers, unless there is a `main_grad`.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import paddle
from paddle import Tensor

from paddle_moe._paddle.callers import find_callers
from paddle_moe._paddle.fleet import (
    before_each_pipeline_forward,
    fleet_keeps_gradients_in_buffers,
    pipelines_in,
    ties_of,
)
from paddle_moe._paddle.optimizers import ShowsTables, innermost
from paddle_moe._paddle.tensors import (
    add_new_gradients_in_place,
    gradient_of,
    is_strided,
    own_gradient,
    pack_new_gradients,
    shares_memory,
)
from paddle_moe.clip.context import StepContext
from paddle_moe.clip.options import ClipOptions
from paddle_moe.layout import records
from paddle_moe.layout.grid import Placement
from paddle_moe.layout.spec import Spec, ranks_of_color, set_fleet_tie
from paddle_moe.layout.topology import Topology
from paddle_moe.reduce import grad_hooks

_marked_pipelines: WeakSet[Any] = WeakSet()


def keep_gradients_in_reach(parameters: Iterable[Tensor]) -> None:
    if paddle.distributed.get_world_size() == 1 or not paddle.in_dynamic_mode():
        return
    has_buffers = fleet_keeps_gradients_in_buffers()
    for each in parameters:
        if not isinstance(each, Tensor) or each.is_dist() or each.stop_gradient:
            continue
        is_in_buffer, added = (
            has_buffers and not hasattr(each, "main_grad"),
            records.edit(each).hooks,
        )
        wanted = {pack_new_gradients: each.ndim > 1, add_new_gradients_in_place: is_in_buffer}
        for add_hook in (hook for hook in wanted if wanted[hook] and hook not in added):
            added.add(add_hook)
            add_hook(each)


def watch_pipelines() -> None:
    """Has each pipeline's ties marked when it first runs, however it is then stepped."""
    before_each_pipeline_forward(_before_pipeline_forward)


def _before_pipeline_forward() -> None:
    mark_ties_once(find_callers().pipeline)


def mark_ties_once(pipeline: Any) -> None:
    if pipeline is not None and pipeline not in _marked_pipelines:
        mark_ties(pipeline)


def mark_ties(model: Any) -> None:
    """Tells the weights of fleet's pipelines which of them are tied, as they have no attribute."""
    for pipeline in pipelines_in(model):
        ties = {id(weight): tie for weight, tie in ties_of(pipeline)}
        for parameter in pipeline.parameters():
            set_fleet_tie(parameter, ties.get(id(parameter)))
        keep_gradients_in_reach(p for p in pipeline.parameters() if id(p) in ties)
        _marked_pipelines.add(pipeline)


class ReducerChecks:
    """Raises for gradients that the reducers and the GradScaler of this step have got wrong."""

    def __init__(self, context: StepContext, options: ClipOptions, topology: Topology) -> None:
        self._fleet = fleet = context.callers.fleet
        self._options, self._topology, stepped = options, topology, context.callers.scaler_steps
        shows_main_grad = isinstance(innermost(stepped), ShowsTables) and not fleet.zero_ranks
        self._leaves_main_grad_scaled = stepped is not None and not shows_main_grad
        keep_gradients_in_reach(fleet.fused or fleet.unsplit.values())
        for spec in map(options.spec_of, fleet.fused):
            if spec.later_copy or spec.on_every_stage or (spec.expert and not spec.all_experts):
                raise NotImplementedError(
                    f"Fleet's tensor_fusion hides parameter '{spec.name}', which is tied or an "
                    "expert's, in a flat buffer, so the norm would be wrong. Set "
                    "sharding_configs.fuse_optimizer to False, or use split_param."
                )

    def require_reduced(self, parameter: Any, given: Any, spec: Spec) -> None:
        """`given` is the parameter, or the ZeRO partition of it that fleet has made."""
        if spec.fleets_sums > 1:
            raise NotImplementedError(
                f"Parameter '{spec.name}' is tied across {spec.fleets_sums + 1} stages. "
                "Fleet sums such gradients pair by pair, which leaves a part out of all but the "
                "last pair's. Cut the pipeline so that two stages hold the weight."
            )
        if self._leaves_main_grad_scaled and getattr(parameter, "main_grad", None) is not None:
            raise ValueError(
                f"This GradScaler has not unscaled the main_grad of parameter '{spec.name}'. Use "
                "fleet.distributed_scaler or, without fleet's ZeRO, paddle_moe's optimizer."
            )
        if paddle.distributed.get_world_size() == 1 or not isinstance(parameter, Tensor):
            return
        if given is not parameter and _has_left_its_buffer(parameter, given):
            raise ValueError(
                f"The gradient of parameter '{spec.name}' has left the buffer that "
                "fleet's split_param reduces, as after a clear_grad, so the step would see zeros. "
                "Call clip.attach(optimizer) before the first backward, or use main_grad."
            )
        record = records.read(parameter)
        if spec.expert_number is not None:  # which may have been added or thawed since
            grad_hooks.expect_reduction(parameter, spec.layout, is_due=True)
        elif spec.expert and self._options.layout and record.is_skipped_by_data_parallel:
            grad_hooks.expect_reduction(parameter, self._options.layout, is_due=True)
        if record.data_parallel and not record.reduction and is_strided(gradient_of(parameter)):
            raise ValueError(
                f"The gradient of parameter '{spec.name}' is strided, as that of a weight "
                "that is used transposed, and DataParallel leaves those unreduced. Call "
                "clip.attach(optimizer) before the first backward, which keeps them contiguous."
            )

    def require_unmixed(self, parameter: Any, spec: Spec, placement: Placement) -> None:
        """Raises if a reducer has taken different values for replicas, and averaged them."""
        if self._topology.group is None:
            return
        fleet, record = self._fleet, records.read(parameter)
        color = ranks_of_color(parameter) if fleet.unsplit else None
        by_fleet = [*fleet.dp_ranks, *(fleet.zero_ranks if color is None else color)]
        by_us = record.reduction.ranks if record.reduction and (spec.expert or spec.split) else []
        by_data_parallel = record.data_parallel.ranks if record.data_parallel else []
        for ranks, cause in zip(
            (by_fleet * spec.expert, by_us, by_data_parallel), _MIXING, strict=True
        ):
            if others := self._topology.ranks_with_other_values(placement, set(ranks)):
                what = "another shard" if spec.split else "other layers"
                raise ValueError(
                    f"Parameter '{spec.name}' holds {'other experts' if spec.expert else what} on "
                    f"rank {min(others)}, but {cause}"
                )


_MIXING = (
    "fleet's optimizer takes the two for replicas, and mixes them. Step without "
    "fleet.distributed_optimizer and reduce with paddle_moe.sync_gradients, or use fleet's "
    "ep_degree with split_param and a color group on each expert.",
    "sync_gradients has taken the two for replicas. Give it the clip's layout. It goes by "
    "parameter attributes alone, and not by is_expert_param_func.",
    "DataParallel overwrites it with the first rank's, and averages their gradients. Before "
    "wrapping the model, call declare_experts or set no_sync=True on experts. Or leave "
    "DataParallel out and use DistributedOptimizer.",
)


def _has_left_its_buffer(parameter: Tensor, its_slice: Tensor) -> bool:
    own, stepped = map(own_gradient, (parameter, its_slice))
    return own is not None and stepped is not None and not shares_memory(own, stepped)
