"""Turns a dense GPT-2 into a mixture of experts."""

from typing import TypeVar

import numpy as np

from paddle_moe import _checks
from paddle_moe.models.gpt2 import GPT2MLP, GPT2Block, GPT2LMHeadModel, GPT2Model
from paddle_moe.moe.layer import MoELayer
from paddle_moe.moe.upcycling import start_from_dense
from paddle_moe.parallel.parameters import remember_names
from paddle_moe.sharding.earlier_optimizers import retire
from paddle_moe.sharding.engine import layout_of

_Model = TypeVar("_Model", GPT2Model, GPT2LMHeadModel)


def upcycle(
    model: _Model, num_experts: int, top_k: int, every: int = 1, *, seed: int = 0
) -> _Model:
    """Replaces the MLP of each `every`-th block by an MoE layer, in place, and returns the model.

    Each expert starts as a copy of the MLP, so the logits stay the same until it is trained. The
    routers start from `seed`, and so alike on all ranks. Call it before `shard_model`, and before
    making the optimizer.
    """
    if not isinstance(model, GPT2Model | GPT2LMHeadModel):
        raise TypeError(f"model must be one of paddle_moe's GPT-2s, not {type(model).__name__}.")
    blocks = [layer for layer in model.sublayers() if isinstance(layer, GPT2Block)]
    if _checks.integer("every", every) > len(blocks):
        raise ValueError(f"every={every} is more than the {len(blocks)} layers. Lower it.")
    if layout_of(model) is not None or not all(isinstance(each.mlp, GPT2MLP) for each in blocks):
        raise ValueError("The model is sharded or upcycled already. Upcycle once, and then shard.")
    random = np.random.default_rng(_checks.integer("seed", seed, least=0))
    config, before = model.config, model.parameters()
    for block in blocks[every - 1 :: every]:
        dense = block.mlp
        options = {"activation": config.activation_function, "dropout": dense.dropout.p}
        sparse = MoELayer(config.n_embd, config.inner_size, num_experts, top_k, **options)
        router = random.normal(0.0, config.initializer_range, sparse.router.weight.shape)
        sources = {"w1": dense.c_fc.weight, "b1": dense.c_fc.bias}
        sources |= {"w2": dense.c_proj.weight, "b2": dense.c_proj.bias}
        start_from_dense(sparse, sources, router)
        if not dense.training:
            sparse.eval()
        block.mlp = sparse
    remember_names(model)
    retire(before, model.parameters(), "upcycle")
    return model
