"""Puts a sharded model's weights back together."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe._paddle.tensors import from_numpy
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.layout.shard import Shard
from paddle_moe.layout.spec import spec_of

_Piece = tuple[Shard, NDArray[Any]]


@without_auto_cast()
def gather_state_dict(model: nn.Layer, layout: Layout) -> dict[str, Tensor]:
    """A copy of the state dict as it was before sharding, without padding, on every rank.

    Every rank must call it. In a pipeline it covers this rank's stage.
    """
    require_layout(layout)
    with collectives.failing_together(layout.world):
        _checks.instance("model", model, nn.Layer, "a paddle.nn.Layer")
        state = model.state_dict()
        for name, tensor in state.items():
            known_shard(name, tensor, layout)
    return gathered(state, layout)


@without_auto_cast()
def gathered(state: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """The whole tensors. All ranks of this stage must call it."""
    shards = {name: known_shard(name, tensor, layout) for name, tensor in state.items()}
    whole: dict[int, Tensor] = {}
    for name, tensor in state.items():
        if id(tensor) in whole:
            continue
        pieces = [(shards[name], tensor.numpy())]
        for group in _groups_that_cut(tensor, layout):
            pieces = [theirs for piece in pieces for theirs in _all_gather(piece, group)]
        array = np.empty(shards[name].whole_shape, pieces[0][1].dtype)
        for shard, local in pieces:
            shard.put(local, array)
        whole[id(tensor)] = from_numpy(array, tensor)
    return {name: whole[id(tensor)] for name, tensor in state.items()}


def known_shard(name: str, tensor: Tensor, layout: Layout) -> Shard:
    _checks.has_storage(f"'{name}'", tensor)
    if tensor.is_dist():
        raise TypeError(
            f"'{name}' is a DistTensor. Use paddle.distributed.save_state_dict for those."
        )
    shard, is_cut = spec_of(tensor).shard, bool(_groups_that_cut(tensor, layout))
    if shard is None and (spec := spec_of(tensor)).expert and spec.stacked and not spec.split:
        each, rest = tensor.shape[0], tensor.shape[1:]
        own = (layout.ep_rank * each, (layout.ep_rank + 1) * each)
        shard = (
            None if spec.all_experts else Shard.everything([each * layout.ep, *rest]).cut(0, [own])
        )
    if shard is None and is_cut:
        raise ValueError(
            f"'{name}' is marked as differing between ranks, but nothing says which part of the "
            "whole it is. Cut it with shard_model, or with paddle_moe.sharding's split_parameter "
            "or split_experts."
        )
    if shard is not None and not is_cut and shard.shape != shard.whole_shape:
        raise ValueError(f"'{name}' was not sharded over {layout}. Pass the model's own layout.")
    return shard or Shard.everything(tensor.shape)


def _groups_that_cut(tensor: Tensor, layout: Layout) -> list[Group]:
    spec = spec_of(tensor)
    groups = [layout.expert_tp_group if spec.expert else layout.tp_group] if spec.split else []
    groups += [layout.ep_group] if spec.expert else []
    return [group for group in groups if group.nranks > 1]


def _all_gather(piece: _Piece, group: Group) -> list[_Piece]:
    shard, local = piece
    described = collectives.all_gather_json([shard.ranges, local.shape], group)
    contents = collectives.all_gather_bytes(local.tobytes(), group)
    return [
        (Shard(shard.whole_shape, ranges), np.frombuffer(content, local.dtype).reshape(shape))
        for (ranges, shape), content in zip(described, contents, strict=True)
    ]
