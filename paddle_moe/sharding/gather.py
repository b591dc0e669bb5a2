"""Gathers a sharded model's weights into whole tensors."""

import io
from itertools import chain
from math import prod
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import from_numpy, to_numpy
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.expert_lists import stored_name
from paddle_moe.layout.layout import Layout, require_layout, require_same_sharding
from paddle_moe.layout.names import live_entries, merged_names, remember_names
from paddle_moe.layout.shard import Shard
from paddle_moe.layout.spec import spec_of

_MESSAGE_BYTES = 1 << 26  # from each rank, unless a single tensor is larger
_Piece = tuple[Shard, NDArray[Any]]


@without_auto_cast()
def gather_state_dict(model: nn.Layer, layout: Layout) -> dict[str, Tensor]:
    """Gathers the unsharded weights on every rank, bit for bit. Every rank must call it.

    Args:
        model: The sharded model.
        layout: The layout that it was sharded over.

    Returns:
        A copy of the state dict as it was before sharding, without padding. It has the declared
        experts of all ranks, by their global numbers. In a pipeline it covers this rank's stage.

    Raises:
        ValueError: A tensor's place in the whole is not known, or the layout is another.
        TypeError: A tensor is a DistTensor.
    """
    require_layout(layout)
    with collectives.failing_together(layout.world):
        _checks.instance("model", model, nn.Layer, "a paddle.nn.Layer")
        remember_names(model)
        entries = model.state_dict() | live_entries(model)
        state = {stored_name(name, each): each for name, each in entries.items()}
        for name, tensor in state.items():
            known_shard(name, tensor, layout)
    numbered = [name for name, each in state.items() if spec_of(each).expert_number is not None]
    return _with_others_experts(gathered(state, layout), numbered, layout.ep_group)


def _with_others_experts(
    state: dict[str, Tensor], numbered: list[str], group: Group
) -> dict[str, Tensor]:
    """Adds the declared experts of the group's other ranks."""
    if group.nranks == 1:
        return state
    own = [(name, to_numpy(state[name])) for name in numbered]
    described = [(name, each.dtype.str, each.shape) for name, each in own]
    heard = collectives.all_gather_json([list(state), described], group)
    sizes = [[np.dtype(t).itemsize * prod(s) for _, t, s in theirs] for _, theirs in heard]
    step = max(_MESSAGE_BYTES // max(chain([1], *sizes)), 1)
    for first in range(0, max(map(len, sizes)), step):
        message = b"".join(each.tobytes() for _, each in own[first : first + step])
        contents = map(io.BytesIO, collectives.all_gather_bytes(message, group))
        for (_, theirs), lengths, content in zip(heard, sizes, contents, strict=True):
            for at, (name, dtype, shape) in enumerate(theirs[first : first + step], first):
                array = np.frombuffer(content.read(lengths[at]), dtype)
                state[name] = paddle.to_tensor(array.reshape(shape))
    return {name: state[name] for name in merged_names([order for order, _ in heard])}


@without_auto_cast()
def gathered(state: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """The whole tensors. All ranks of this stage must call it."""
    shards = {name: known_shard(name, tensor, layout) for name, tensor in state.items()}
    whole: dict[int, Tensor] = {}
    for name, tensor in state.items():
        if id(tensor) in whole:
            continue
        pieces = [(shards[name], to_numpy(tensor))]
        for group in _sharding_groups(tensor, layout):
            pieces = [theirs for piece in pieces for theirs in _all_gather(piece, group)]
        array = np.empty(shards[name].whole_shape, pieces[0][1].dtype)
        for shard, local in pieces:
            shard.put(local, array)
        whole[id(tensor)] = from_numpy(array, tensor)
    return {name: whole[id(tensor)] for name, tensor in state.items()}


def has_unknown_order(tensor: Tensor, layout: Layout) -> bool:
    """Whether fleet has sharded its columns, which may be of fused parts that nobody declared."""
    spec = spec_of(tensor)
    is_by_column = spec.split and spec.split_axis in (-1, tensor.ndim - 1)
    return is_by_column and spec.shard is None and spec.parts is None and layout.tp > 1


def _shard_by_attributes(tensor: Tensor, layout: Layout) -> Shard | None:
    spec = spec_of(tensor)
    if spec.expert and spec.stacked and not spec.split and not spec.all_experts:
        return Shard.of_even_split(tensor.shape, 0, None, layout.ep, layout.ep_rank)
    is_dense_or_listed = not spec.expert or spec.expert_number is not None
    if spec.split and spec.split_axis is not None and is_dense_or_listed:
        axis = spec.split_axis % tensor.ndim
        return Shard.of_even_split(tensor.shape, axis, spec.parts, layout.tp, layout.tp_rank)
    return None


def known_shard(name: str, tensor: Tensor, layout: Layout, takes_any_order: bool = False) -> Shard:
    _checks.has_storage(f"'{name}'", tensor)
    if tensor.is_dist():
        raise TypeError(
            f"'{name}' is a DistTensor. Use paddle.distributed.save_state_dict for those."
        )
    shard, is_sharded = spec_of(tensor).shard, bool(_sharding_groups(tensor, layout))
    if spec_of(tensor).expert_number is not None:
        require_same_sharding(spec_of(tensor), layout.grid, "this call")
    if has_unknown_order(tensor, layout) and not takes_any_order:
        raise ValueError(
            f"'{name}' is sharded by one of fleet's layers, and may hold fused parts. Say how many "
            "with paddle_moe.sharding.declare_parts."
        )
    if shard is None and is_sharded:
        shard = _shard_by_attributes(tensor, layout)
    if shard is None and is_sharded:
        raise ValueError(
            f"'{name}' has is_distributed or is_expert set, but nothing says which shard of the "
            "whole it is. Shard it with shard_model, or with paddle_moe.sharding's split_parameter "
            "or split_experts. For experts in a LayerList, call sharding.declare_experts."
        )
    if shard is not None and not is_sharded and shard.shape != shard.whole_shape:
        raise ValueError(f"'{name}' was not sharded over {layout}. Pass the model's own layout.")
    return shard or Shard.everything(tensor.shape)


def _sharding_groups(tensor: Tensor, layout: Layout) -> list[Group]:
    spec = spec_of(tensor)
    groups = [layout.expert_tp_group if spec.expert else layout.tp_group] if spec.split else []
    groups += [layout.ep_group] if spec.expert and spec.expert_number is None else []
    return [group for group in groups if group.nranks > 1]


def _all_gather(piece: _Piece, group: Group) -> list[_Piece]:
    shard, local = piece
    described = collectives.all_gather_json([shard.ranges, local.shape], group)
    contents = collectives.all_gather_bytes(local.tobytes(), group)
    return [
        (Shard(shard.whole_shape, ranges), np.frombuffer(content, local.dtype).reshape(shape))
        for (ranges, shape), content in zip(described, contents, strict=True)
    ]
