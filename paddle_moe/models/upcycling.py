"""Turns a dense GPT-2 into a mixture of experts."""

from typing import TypeVar

import numpy as np
import paddle

from paddle_moe import _checks, _paddle
from paddle_moe.models.gpt2 import GPT2MLP, GPT2Block, GPT2LMHeadModel, GPT2Model
from paddle_moe.models.moe import MoELayer
from paddle_moe.sharding.engine import layout_of

_Model = TypeVar("_Model", GPT2Model, GPT2LMHeadModel)


def upcycle(
    model: _Model, num_experts: int, top_k: int, every: int = 1, *, seed: int = 0
) -> _Model:
    """Replaces the MLP of each `every`-th block by an MoE layer, in place, and returns the model.

    Each expert starts as a copy of the MLP, so the logits stay the same until it is trained. The
    routers start from `seed`, and so alike on all ranks. Call it before `shard_model`.
    """
    if not isinstance(model, GPT2Model | GPT2LMHeadModel):
        raise TypeError(f"model must be one of paddle_moe's GPT-2s, not {type(model).__name__}.")
    blocks = [layer for layer in model.sublayers() if isinstance(layer, GPT2Block)]
    if _checks.integer("every", every) > len(blocks):
        raise ValueError(f"every={every} is more than the {len(blocks)} layers. Lower it.")
    if layout_of(model) is not None or not all(isinstance(each.mlp, GPT2MLP) for each in blocks):
        raise ValueError("The model is sharded or upcycled already. Upcycle once, and then shard.")
    random = np.random.default_rng(_checks.integer("seed", seed, least=0))
    config = model.config
    for block in blocks[every - 1 :: every]:
        dense = block.mlp
        options = {"activation": config.activation_function, "dropout": dense.dropout.p}
        sparse = MoELayer(config.n_embd, config.inner_size, num_experts, top_k, **options)
        router = random.normal(0.0, config.initializer_range, sparse.router.weight.shape)
        sparse.router.weight.set_value(paddle.to_tensor(router).astype(sparse.router.weight.dtype))
        if dense.c_fc.weight.dtype != sparse.router.weight.dtype:
            sparse.to(dtype=_paddle.dtype_name(dense.c_fc.weight))
        sources = {"w1": dense.c_fc.weight, "b1": dense.c_fc.bias}
        sources |= {"w2": dense.c_proj.weight, "b2": dense.c_proj.bias}
        for name, source in sources.items():
            stacked = getattr(sparse.experts, name)
            stacked.set_value(np.repeat(source.numpy()[None], num_experts, axis=0))
            stacked.stop_gradient = source.stop_gradient
        if not dense.training:
            sparse.eval()
        block.mlp = sparse
    return model
