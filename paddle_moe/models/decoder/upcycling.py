"""Turns a dense decoder, whole or sharded, into its family with experts."""

import numpy as np
from paddle import nn

from paddle_moe._paddle.tensors import dtype_name
from paddle_moe.comm import collectives
from paddle_moe.files import tensor_files
from paddle_moe.layout.layout import world_of
from paddle_moe.models.decoder.config import upcycled
from paddle_moe.models.decoder.layers import sparse_mlp
from paddle_moe.models.decoder.model import CausalLM
from paddle_moe.models.decoder.stored import part_held
from paddle_moe.moe.mlp import GatedMLP
from paddle_moe.moe.policy import MoEPolicy
from paddle_moe.sharding import hollow
from paddle_moe.sharding.engine import layout_of, shard_model
from paddle_moe.sharding.gather import gathered
from paddle_moe.sharding.stages import is_here

_SOURCES = {"w1": "up_proj.weight", "w2": "down_proj.weight"}


def upcycle_decoder(
    model: CausalLM, num_experts: int, top_k: int, every: int, seed: int, z_loss: bool
) -> None:
    """A rank gathers one dense MLP at a time, and builds only its own part of the experts."""
    layout = layout_of(model)
    world = world_of(layout)
    with collectives.failing_together(world):
        config = upcycled(model.config, num_experts, top_k, every)
        chosen = [block for index, block in enumerate(model.layers) if config.is_sparse(index)]
        blocks = list(filter(is_here, chosen))
        for mlp in (each.mlp for each in blocks):
            is_plain = isinstance(mlp, GatedMLP) and mlp.activation == config.hidden_act
            if not is_plain or set(mlp.state_dict()) != set(_SOURCES.values()):
                raise ValueError("An MLP has been changed. Upcycle first, and then change it.")
    if len(collectives.all_gather_distinct([config.to_dict(), seed, z_loss], world)) > 1:
        raise ValueError("The ranks upcycle in different ways. Give all the same arguments.")
    z_loss = z_loss or model.records_z_loss
    layers = hollow.build(
        lambda: nn.LayerList([sparse_mlp(config, z_loss) for _ in blocks]),
        dtype_name(blocks[0].mlp.up_proj.weight) if blocks else "float32",
    )
    if layout is not None:
        shard_model(layers, layout, MoEPolicy)
    random = np.random.default_rng(seed)
    successors = dict(zip(map(id, blocks), layers, strict=True))
    for block in chosen:
        drawn = random.normal(0.0, config.initializer_range, (config.hidden_size, num_experts))
        if (layer := successors.get(id(block))) is None:
            continue
        own = block.mlp.state_dict()
        dense = own if layout is None else gathered(own, layout)
        with hollow.filling(layer.router.weight) as router:
            router[...] = drawn
        for name, source in _SOURCES.items():
            stacked = getattr(layer.experts, name)
            shard = part_held(stacked)
            copies = np.broadcast_to(tensor_files.view(dense[source]), shard.whole_shape)
            with hollow.filling(stacked) as local:
                for there, here in shard.boxes():
                    local[here] = copies[there]
            stacked.stop_gradient = own[source].stop_gradient
    for block, layer in zip(blocks, layers, strict=True):
        if not block.mlp.training:
            layer.eval()
        block.mlp = layer
    model.config, model.records_z_loss = config, z_loss
