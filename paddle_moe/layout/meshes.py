"""Finds the replicas of a DistTensor's shard, and reshards DistTensors."""

import math
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle import Tensor


def holders_of(tensor: Tensor) -> tuple[int, ...]:
    """The ranks that hold a replica of this one's shard. Empty outside the mesh."""
    mesh = tensor.process_mesh
    if dist.get_rank() not in mesh.process_ids:
        return ()
    along = zip(_place_in(mesh), tensor.placements, strict=True)
    same = tuple(at if how.is_shard() else slice(None) for at, how in along)
    return tuple(np.ravel(np.reshape(mesh.process_ids, mesh.shape)[same]).tolist())


def first_row(tensor: Tensor) -> int:
    """Where this rank's shard begins on the first dimension. The last shards may be shorter."""
    mesh, start, rows = tensor.process_mesh, 0, tensor.shape[0]
    cuts = zip(tensor.placements, _place_in(mesh), mesh.shape, strict=True)
    own = [cut for cut in cuts if cut[0].is_shard(0)]
    # Where two axes shard it, only a placement's text shows its shard_order.
    for _, at, ranks in sorted(own, key=lambda cut: str(cut[0])):
        size = math.ceil(rows / ranks)
        start, rows = start + at * size, min(size, rows - at * size)
    return start


def _place_in(mesh: Any) -> list[int]:
    return list(map(int, np.unravel_index(mesh.process_ids.index(dist.get_rank()), mesh.shape)))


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
