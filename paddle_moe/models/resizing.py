"""Changes the size of a model's vocabulary, on any parallel layout."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe._paddle.tensors import from_numpy, new_parameter
from paddle_moe.comm import collectives
from paddle_moe.files import tensor_files
from paddle_moe.interop import data_parallel
from paddle_moe.layout import records
from paddle_moe.layout.layout import Layout, world_of
from paddle_moe.layout.shard import Shard
from paddle_moe.layout.spec import copy_attributes, declare, spec_of
from paddle_moe.models.output import LMHead
from paddle_moe.sharding.earlier_optimizers import retire_all
from paddle_moe.sharding.embedding import Embedding, own_tokens, vocabulary_shard
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.gather import gathered
from paddle_moe.sharding.layers import VocabParallelEmbedding, VocabParallelHead
from paddle_moe.sharding.shards import assign_layout
from paddle_moe.sharding.stages import OnOtherStage

_Config = TypeVar("_Config")
_PARALLEL = (VocabParallelEmbedding, VocabParallelHead)
_CALL = "resize_token_embeddings"


def resize(
    model: nn.Layer,
    ends: list[nn.Layer],
    tokens: int,
    multiple: int | None,
    config_for: Callable[[int], _Config],
) -> _Config:
    """Resizes `ends`, which are the embedding and any head. Returns the model's new config."""
    layout = layout_of(model)
    with collectives.failing_together(world_of(layout)):
        step = 1 if multiple is None else _checks.integer("pad_to_multiple_of", multiple)
        size = -(-_checks.integer("new_num_tokens", tokens) // step) * step
        config = config_for(size)
        for layer in ends:
            _require_plain(layer)
    if len(sizes := collectives.all_gather_distinct(size, world_of(layout))) > 1:
        raise ValueError(
            f"The ranks resize to {sizes[0][1]} and {sizes[1][1]} tokens. Give all the same size."
        )
    if size == model.config.vocab_size:
        return model.config
    with collectives.failing_together(world_of(layout)):
        if data_parallel.is_wrapped(model.parameters()):
            raise ValueError(
                "The model is inside a DataParallel, which would not average the gradients of the "
                f"new weights. Call {_CALL} first, and then wrap."
            )
    old = {id(each): each for layer in ends for each in layer.parameters()}
    new = {key: _resized(each, size, layout) for key, each in old.items()}
    retire_all(model.parameters(), list(old.values()), _CALL)
    for layer in model.sublayers():
        for name, each in list(layer.named_parameters(include_sublayers=False)):
            if id(each) in new:
                setattr(layer, name, new[id(each)])
    for layer in ends:
        if isinstance(layer, Embedding):
            layer.set_vocab_size(size)
        elif isinstance(layer, _PARALLEL):
            layer.vocab_size, (layer.start, layer.rows) = size, own_tokens(size, layer.layout)
    return config


def _require_plain(layer: nn.Layer) -> None:
    names = layer.state_dict().keys()
    if type(layer) not in (Embedding, LMHead, OnOtherStage, *_PARALLEL) or names - {
        "weight",
        "bias",
    }:
        raise ValueError(
            f"The embedding or the head has been changed, to a {type(layer).__name__} with "
            f"{list(names)}. Call {_CALL} first, and then change it."
        )
    for each in layer.parameters():
        _checks.has_storage(f"'{spec_of(each).name}'", each)
        if each.is_dist():
            raise TypeError(f"'{spec_of(each).name}' is a DistTensor. Call {_CALL} before that.")


def _resized(old: Tensor, size: int, layout: Layout | None) -> Tensor:
    """The mean is taken of the whole table, so that it has the same bits on every layout."""
    spec = spec_of(old)
    whole = old if layout is None else gathered({spec.name: old}, layout)[spec.name]
    rows = tensor_files.view(whole)
    values: Any = np.empty((size, *rows.shape[1:]), rows.dtype)
    values[: len(rows)], values[len(rows) :] = rows[:size], rows.mean(0, np.float64)
    shard = Shard.everything(values.shape)
    if layout is not None and spec.split:
        shard, padded_shape = vocabulary_shard(values.shape, 0, layout)
        values = shard.take(values, padded_shape)
    new = new_parameter(from_numpy(tensor_files.for_paddle(values), old))
    vars(new).clear()  # so that Paddle's own attributes, such as need_clip, are copied too
    copy_attributes(new, old)
    new.name, new.stop_gradient = old.name, old.stop_gradient
    if spec.shard is not None:
        declare(new, shard=shard)
    if layout is not None:
        assign_layout(new, layout)
        records.note_grid([new], layout.grid)
    return new
