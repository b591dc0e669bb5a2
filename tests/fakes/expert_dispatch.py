"""The operators by which Paddle's incubate MoELayer counts, drops and exchanges tokens.

A choice of -1 is a dropped token. Counts are listed by rank, and within a rank by expert.
"""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import _C_ops, _legacy_C_ops


def _number_count(choices, experts):
    chosen = choices.numpy().ravel()
    return paddle.to_tensor(np.bincount(chosen[chosen >= 0], minlength=experts), choices.dtype)


def _assign_pos(choices, _, kept):
    """A GPU promises no order among an expert's tokens, so this does not keep theirs."""
    backwards = choices.numpy().ravel()[::-1]
    positions = len(backwards) - 1 - np.argsort(backwards, kind="stable")
    return paddle.to_tensor(positions[len(positions) - int(kept) :])


def _limit_by_capacity(counts, capacity, ranks):
    """Earlier ranks are served first."""
    served = np.minimum(counts.numpy().reshape(ranks, -1).cumsum(0), capacity.numpy())
    return paddle.to_tensor(np.diff(served, axis=0, prepend=0).reshape(counts.shape))


def _prune_gate_by_capacity(choices, room, *_):
    chosen = choices.numpy().copy()
    for expert, count in enumerate(room.numpy().ravel()):
        chosen.flat[np.flatnonzero(chosen == expert)[count:]] = -1
    return paddle.to_tensor(chosen)


def _random_routing(draws, weights, choices):
    chosen = choices.numpy().copy()
    chosen[2 * weights.astype("float32").numpy()[:, 1] < draws.numpy(), 1] = -1
    return paddle.to_tensor(chosen)


def _exchange(rows, sent, received, group):
    arrived = paddle.empty([int(received.sum()), rows.shape[1]], rows.dtype)
    sizes = (each.sum(1).tolist() for each in (received, sent))
    group.process_group.all_to_all_single(arrived, rows.contiguous(), *sizes)
    return arrived


def _dispatch(own_counts, all_counts, attributes):
    """The group, both counts as `[ranks, experts]`, and what sorts arriving rows by expert."""
    group = dist.get_group(attributes[attributes.index("ring_id") + 1])
    own, everyones = (each.numpy().reshape(group.nranks, -1) for each in (own_counts, all_counts))
    experts = np.repeat(np.indices(everyones.shape)[1].ravel(), everyones.ravel())
    return group, own, everyones, np.argsort(experts, kind="stable")


def _reordered(rows, order):
    return paddle.to_tensor(rows.numpy()[order])


def _global_scatter(rows, own_counts, all_counts, *attributes):
    group, own, everyones, order = _dispatch(own_counts, all_counts, attributes)
    return _reordered(_exchange(rows, own, everyones, group), order)


def _global_gather(rows, own_counts, all_counts, *attributes):
    group, own, everyones, order = _dispatch(own_counts, all_counts, attributes)
    return _exchange(_reordered(rows, np.argsort(order)), everyones, own, group)


def enable():
    _C_ops.number_count, _C_ops.assign_pos = _number_count, _assign_pos
    _C_ops.limit_by_capacity = _limit_by_capacity
    _C_ops.prune_gate_by_capacity = _prune_gate_by_capacity
    _legacy_C_ops.random_routing = _random_routing
    _legacy_C_ops.global_scatter, _legacy_C_ops.global_gather = _global_scatter, _global_gather
