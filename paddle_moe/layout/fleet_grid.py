"""Reads fleet's topology, with no communication."""

from collections import Counter
from typing import Any

from paddle_moe._paddle.fleet import expert_mesh
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.grid import Grid, Place

_ZERO_AXES = {"sharding", "moe_sharding", "dense_sharding", "context"}


def fleet_grid(topology: Any) -> Grid:
    dense_mesh = topology.topology()
    experts = expert_mesh(topology)
    places = []
    seen: Counter[tuple[int, int]] = Counter()
    first_of_zero: dict[tuple[int, ...], int] = {}
    for rank in range(dense_mesh.world_size()):
        at = dense_mesh.get_coord(rank)._asdict()
        pp, tp = at["pipe"], at["model"]
        dp = seen[pp, tp]
        seen[pp, tp] += 1
        outside_zero = tuple(index for axis, index in at.items() if axis not in _ZERO_AXES)
        zero = first_of_zero.setdefault(outside_zero, rank)
        if experts is None:
            places.append(Place(pp, dp, tp, dp, 0, tp, zero, zero))
        else:
            # Fleet keeps experts whole, and shards their gradients over all of their replicas.
            expert = experts.get_coord(rank)
            places.append(Place(pp, dp, tp, expert.moe_sharding, expert.expert, 0, zero, 0))
    return Grid(places)


def fleet_groups(topology: Any) -> dict[str, Group]:
    """Fleet's groups that may serve an axis. They do if they have its ranks."""
    groups = {
        "tp": topology.get_model_parallel_group(),
        "pp": topology.get_pipe_parallel_group(),
        "dp": topology.get_data_parallel_group(),
        "sharding": topology.get_sharding_parallel_group(),
    }
    if expert_mesh(topology) is not None:
        groups["ep"] = topology.get_expert_parallel_group()
        groups["expert_dp"] = topology.get_moe_sharding_parallel_group()
    return groups
