"""DistTensors: who owns a shard, and how to move one."""

from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle import Tensor


def owns_shard(tensor: Tensor) -> bool:
    """Whether this rank is the first of those that hold a copy of its shard."""
    mesh = tensor.process_mesh
    if dist.get_rank() not in mesh.process_ids:
        return False
    place = np.unravel_index(mesh.process_ids.index(dist.get_rank()), mesh.shape)
    return all(at == 0 or how.is_shard() for at, how in zip(place, tensor.placements, strict=True))


def reduced(tensor: Tensor) -> Tensor:
    """The tensor itself, or if it is partial, its sum."""
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    whole = [dist.Replicate() if each.is_partial() else each for each in tensor.placements]
    return dist.reshard(tensor, tensor.process_mesh, whole)


def placed(tensor: Tensor, mesh: Any, placements: list[Any]) -> Tensor:
    """The tensor itself if it lies that way already, else a copy that does."""
    if not tensor.is_dist():
        return dist.shard_tensor(tensor.detach(), mesh, placements)
    if tensor.process_mesh == mesh and tensor.placements == placements:
        return tensor
    # By way of a replica, since gloo can neither reduce-scatter nor exchange shards.
    pairs = list(zip(tensor.placements, placements, strict=False))
    between = [have if have == want else dist.Replicate() for have, want in pairs]
    if between not in (tensor.placements, placements):
        tensor = dist.reshard(tensor, tensor.process_mesh, between)
    return dist.reshard(tensor, mesh, placements)
