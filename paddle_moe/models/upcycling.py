"""Turns a dense model into a mixture of experts."""

from typing import TypeVar

import numpy as np

from paddle_moe import _checks
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import world_of
from paddle_moe.layout.names import remember_names
from paddle_moe.models.decoder.model import CausalLM
from paddle_moe.models.decoder.upcycling import upcycle_decoder
from paddle_moe.models.gpt2.model import GPT2MLP, GPT2Block, GPT2LMHeadModel, GPT2Model
from paddle_moe.moe.layer import MoELayer
from paddle_moe.moe.upcycling import start_from_dense
from paddle_moe.sharding.earlier_optimizers import retire
from paddle_moe.sharding.engine import layout_of

_Model = TypeVar("_Model", GPT2Model, GPT2LMHeadModel, CausalLM)


def upcycle(
    model: _Model,
    num_experts: int,
    top_k: int,
    every: int = 1,
    *,
    seed: int = 0,
    z_loss: bool = False,
) -> _Model:
    """Replaces the MLP of each `every`-th block by an MoE layer, in place, and returns the model.

    Each expert starts as a copy of the MLP, so the logits stay the same until it is trained. The
    routers start from `seed`, and so alike on all ranks. Call it before making the optimizer.

    A Llama becomes a Mixtral, and a Qwen3 a Qwen3-MoE. Those may be sharded already, and then every
    rank must call it. A GPT-2 must not be.
    """
    if not isinstance(model, GPT2Model | GPT2LMHeadModel | CausalLM):
        raise TypeError(
            f"model must be one of paddle_moe's GPT-2s or a CausalLM, not {type(model).__name__}."
        )
    blocks = [layer for layer in model.sublayers() if isinstance(layer, GPT2Block)]
    layout = layout_of(model) if isinstance(model, CausalLM) else None
    with collectives.failing_together(world_of(layout)):
        count = len(model.layers if isinstance(model, CausalLM) else blocks)
        if (every := _checks.integer("every", every)) > count:
            raise ValueError(f"every={every} is more than the {count} layers. Lower it.")
        if _checks.integer("num_experts", num_experts) < _checks.integer("top_k", top_k):
            raise ValueError(f"top_k={top_k} is more than num_experts={num_experts}. Lower it.")
        seed, z_loss = _checks.integer("seed", seed, least=0), _checks.flag("z_loss", z_loss)
    before = model.parameters()
    if isinstance(model, CausalLM):
        upcycle_decoder(model, num_experts, top_k, every, seed, z_loss)
    else:
        _upcycle_gpt2(model, blocks, num_experts, top_k, every, seed, z_loss)
    remember_names(model)
    retire(before, model.parameters(), "upcycle")
    return model


def _upcycle_gpt2(
    model: GPT2Model | GPT2LMHeadModel,
    blocks: list[GPT2Block],
    num_experts: int,
    top_k: int,
    every: int,
    seed: int,
    z_loss: bool,
) -> None:
    if layout_of(model) is not None or not all(isinstance(each.mlp, GPT2MLP) for each in blocks):
        raise ValueError("The model is sharded or upcycled already. Upcycle once, and then shard.")
    config, random = model.config, np.random.default_rng(seed)
    for block in blocks[every - 1 :: every]:
        dense = block.mlp
        options = {"activation": config.activation_function, "dropout": dense.dropout.p}
        sparse = MoELayer(
            config.n_embd, config.inner_size, num_experts, top_k, z_loss=z_loss, **options
        )
        router = random.normal(0.0, config.initializer_range, sparse.router.weight.shape)
        sources = {"w1": dense.c_fc.weight, "b1": dense.c_fc.bias}
        sources |= {"w2": dense.c_proj.weight, "b2": dense.c_proj.bias}
        start_from_dense(sparse, sources, router)
        if not dense.training:
            sparse.eval()
        block.mlp = sparse
