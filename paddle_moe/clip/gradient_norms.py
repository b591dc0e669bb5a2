"""The norm of each whole tensor's gradient, to see which one has spiked."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.fleet import fleet_topology
from paddle_moe._paddle.runtime import current_device
from paddle_moe._paddle.tensors import flat_view, gradient_of, rows_as_dense
from paddle_moe.clip.adaptive import slots
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout, require_layout, require_same_cut
from paddle_moe.layout.names import named
from paddle_moe.layout.spec import spec_of
from paddle_moe.reduce import tracking
from paddle_moe.reduce.flat import Flat

_SUBTOTALS = 4  # one that counts, and the extra totals of core/clip_rule.h


def gradient_norms(
    named_parameters: Iterable[tuple[str, Tensor]], layout: Layout
) -> dict[str, float | NDArray[np.float64]]:
    """Each name's unsharded L2 norm, or for a stack an array over all of its layer's experts.

    Every rank must call it, with gradients that are reduced: after `sync_gradients`, or between a
    DistributedOptimizer's `step` and `clear_grad`. A missing gradient has the norm 0. It waits for
    the device, and exchanges names, so a large job should not call it at every step.

    >>> layer = pm.MoELayer(2, 4, num_experts=2, bias=False)
    >>> (layer.experts.w1[1, 0] * 1.5).sum().backward()
    >>> norms = gradient_norms(layer.named_parameters(), pm.Layout())
    >>> norms["router.weight"], norms["experts.w1"].tolist()
    (0.0, [0.0, 3.0])
    """
    require_layout(layout)
    grid, rank = layout.grid, layout.rank
    with collectives.failing_together(layout.world):
        listed = named(named_parameters)
        entries = slots.entries_of(listed, lambda each: grid.scope(rank, spec_of(each)))
        parts = {name: _counted_part(name, parameter, layout) for name, parameter in listed}
    directory, table = slots.Directory(entries, layout.world, {}), ops.GradientTable()
    items = []
    for name, parameter in listed:
        if (part := parts[name]) is not None:
            own = slots.Slots.of(parameter, directory.spans[name].start, part[1])
            items.append((parameter, part[0], (0, 0, False, 0, own)))
    with collectives.failing_together(layout.world):
        table.load([], ops.Source.PAIRS, max, items, _SUBTOTALS, current_device())
        totals = table.measure(ops.Order.L2, True, 1, None, False, len(directory.values), False)
    norms = np.sqrt(collectives.all_reduce(totals, layout.world).numpy()[_SUBTOTALS + 1 :])

    found: dict[str, Any] = {}
    for name, parameter in listed:
        spec, spans = spec_of(parameter), [directory.spans[name]]
        if spec.stacked and (spec.expert or spec.expert_over_tp):
            peers = grid.peers("ep" if spec.expert else "tp", rank)
            spans = [directory.span_in(grid.scope(peer, spec), name) for peer in peers]
        values = np.concatenate([norms[span.start : span.stop] for span in spans])
        found[name] = values if spec.stacked else float(values[0])
    return found


def _counted_part(name: str, parameter: Tensor, layout: Layout) -> tuple[Tensor, int] | None:
    """The part of the gradient that this rank counts, with the element that it begins at."""
    spec, gradient = spec_of(parameter), gradient_of(parameter)
    require_same_cut(spec, layout.grid, "gradient_norms")
    if parameter.is_dist():
        raise NotImplementedError(
            f"Parameter '{name}' is a DistTensor, which gradient_norms does not take. Use "
            "ops.squared_l2_norm(gradients, per_tensor=True)."
        )
    if gradient is None or parameter.stop_gradient:
        return None
    holders, copies, _ = layout.placement(parameter)
    reduction, home = tracking.reductions.get(parameter), tracking.home_of(parameter)
    if isinstance(home, Flat) and not home.is_replaced and layout.world_size > 1:
        if (span := home.reduced_span(parameter)) is None:
            raise ValueError(
                f"DistributedOptimizer has not reduced the gradient of '{name}'. Call "
                "gradient_norms after its step, and before clear_grad."
            )
        if span == range(gradient.size) and reduction and reduction.is_whole:
            copies = (holders[:1],)
        if layout.rank not in copies[0] or spec.later_copy or not span:
            return None
        return flat_view(gradient, span), span.start
    if layout.sharding > 1 and fleet_topology() is not None:
        raise NotImplementedError(
            "gradient_norms cannot see how fleet's ZeRO has divided the gradients. Use clip.norms "
            "with a label_func, or DistributedOptimizer."
        )
    if layout.rank != holders[0] or holders[0] not in copies[0] or spec.later_copy:
        return None
    is_sparse = gradient.is_selected_rows()
    return rows_as_dense(gradient, parameter) if is_sparse else gradient, 0
