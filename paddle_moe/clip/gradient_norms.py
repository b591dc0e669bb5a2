"""Computes each parameter's unsharded gradient norm, to show which one has spiked."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.fleet import fleet_topology
from paddle_moe._paddle.runtime import current_device
from paddle_moe._paddle.tensors import flat_view, gradient_of, rows_as_dense
from paddle_moe.clip.adaptive_state import Slots, count_of, number_tensors, require_numberable
from paddle_moe.comm import collectives
from paddle_moe.layout import records
from paddle_moe.layout.layout import Layout, require_layout, require_same_sharding
from paddle_moe.layout.names import merged_names, named
from paddle_moe.layout.plan import ParallelPlan
from paddle_moe.layout.spec import spec_of
from paddle_moe.layout.topology import topology_of
from paddle_moe.reduce import grad_hooks
from paddle_moe.reduce.grad_buffer import GradBuffer

_SUBTOTALS = 4  # one that counts, and the extra totals of core/clip_rule.h


def gradient_norms(
    named_parameters: Iterable[tuple[str, Tensor]], layout: Layout
) -> dict[str, float | NDArray[np.float64]]:
    """Returns the L2 norm of each parameter's unsharded gradient. Every rank must call it.

    The gradients must be reduced, so call it after `sync_gradients`, or between a
    `DistributedOptimizer`'s `step` and `clear_grad`. It waits for the device and exchanges names,
    so a large job should not call it at every step.

    It reads the gradients as they are. Our optimizers leave them unclipped, except in the slower
    cases that `paddle_moe.optimizer` lists, or if the clip is a subclass that overrides its call.

    Args:
        named_parameters: A model, or its parameters with their names.
        layout: The parallel layout.

    Returns:
        A dict from each name to the norm, which is 0 for a missing gradient. Stacked experts have
        an array, with one norm for each expert of the layer. Experts from `declare_experts` are
        there for all ranks, under their global numbers.

    Raises:
        ValueError: A gradient has not been reduced, or the ranks' names do not match.
        NotImplementedError: A parameter is a DistTensor, or under fleet's ZeRO.

    Examples:
        >>> layer = pm.MoELayer(2, 4, num_experts=2, bias=False)
        >>> (layer.experts.w1[1, 0] * 1.5).sum().backward()
        >>> norms = gradient_norms(layer.named_parameters(), pm.Layout())
        >>> norms["router.weight"], norms["experts.w1"].tolist()
        (0.0, [0.0, 3.0])
    """
    require_layout(layout)
    with collectives.failing_together(layout.world):
        listed = named(named_parameters)
        specs = [replace(spec_of(parameter), name=name) for name, parameter in listed]
        require_numberable(specs, [name for name, _ in listed])
        parts = [_counted_part(name, parameter, layout) for name, parameter in listed]
    plan = ParallelPlan(specs, topology_of(layout), details=list(map(count_of, specs)))
    slots, table = number_tensors(plan), ops.GradientTable()
    items = [
        (parameter, part[0], (0, 0, False, 0, Slots.of(spec, slots[key].start, part[1])))
        for (_, parameter), part, spec, key in zip(listed, parts, specs, plan.keys, strict=True)
        if part is not None
    ]
    with collectives.failing_together(layout.world):
        # With no lists, the table asks for no ParamClipInfo, so any callable will do.
        table.load([], ops.Source.PAIRS, max, items, _SUBTOTALS, current_device())
        count = sum(map(len, slots.values()))
        totals = table.measure(ops.Order.L2, True, 1, None, False, count, False)
    norms = np.sqrt(collectives.all_reduce(totals, layout.world).numpy()[_SUBTOTALS + 1 :])

    found: dict[str, Any] = {}
    for spec, own_key in zip(specs, plan.keys, strict=True):
        keys = [own_key]
        if spec.stacked and (spec.expert or spec.expert_over_tp):
            peers = layout.grid.peers("ep" if spec.expert else "tp", layout.rank)
            keys = [_key_on(plan, peer, spec.name) for peer in peers]
        values = np.concatenate([norms[slots[key].start : slots[key].stop] for key in keys])
        found[spec.name] = values if spec.stacked else float(values[0])
    if all(spec.expert_number is None for spec in specs):
        return found
    lists = plan.lists(layout.ep_group.ranks).values()
    found = {e.name: float(norms[slots[e.key].start]) for theirs in lists for e in theirs} | found
    return {name: found[name] for name in merged_names([[e.name for e in own] for own in lists])}


def _key_on(plan: ParallelPlan, rank: int, name: str) -> str:
    if (key := plan.keys_by_name(rank).get(name)) is None:
        raise ValueError(
            f"Other ranks hold experts of '{name}', but list none under that name. Give every "
            "rank's parameters the same names."
        )
    return key


def _counted_part(name: str, parameter: Tensor, layout: Layout) -> tuple[Tensor, int] | None:
    """Returns the part of the gradient that this rank counts, and its first element."""
    spec, gradient = spec_of(parameter), gradient_of(parameter)
    require_same_sharding(spec, layout.grid, "gradient_norms")
    if parameter.is_dist():
        raise NotImplementedError(
            f"Parameter '{name}' is a DistTensor, which gradient_norms does not take. Use "
            "ops.squared_l2_norm(gradients, per_tensor=True)."
        )
    if gradient is None or parameter.stop_gradient:
        return None
    holders, replicas, _ = layout.placement(parameter)
    reduction, store = records.read(parameter).reduction, grad_hooks.store_of(parameter)
    if isinstance(store, GradBuffer) and not store.is_replaced and layout.world_size > 1:
        if (span := store.reduced_span(parameter)) is None:
            raise ValueError(
                f"DistributedOptimizer has not reduced the gradient of '{name}'. Call "
                "gradient_norms after its step, and before clear_grad."
            )
        if span == range(gradient.size) and reduction and reduction.is_whole:
            replicas = (holders[:1],)
        if layout.rank not in replicas[0] or spec.later_copy or not span:
            return None
        return flat_view(gradient, span), span.start
    if layout.sharding > 1 and fleet_topology() is not None:
        raise NotImplementedError(
            "gradient_norms cannot see how fleet's ZeRO has divided the gradients. Use clip.norms "
            "with a label_func, or DistributedOptimizer."
        )
    if layout.rank != holders[0] or holders[0] not in replicas[0] or spec.later_copy:
        return None
    is_sparse = gradient.is_selected_rows()
    return rows_as_dense(gradient, parameter) if is_sparse else gradient, 0
