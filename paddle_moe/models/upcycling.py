"""Turns a dense model into a mixture of experts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from paddle import nn

from paddle_moe import _checks
from paddle_moe._paddle.tensors import dtype_name
from paddle_moe.comm import collectives
from paddle_moe.files import tensor_files
from paddle_moe.layout.layout import Layout, world_of
from paddle_moe.layout.names import live_entries, remember_names
from paddle_moe.models.decoder.config import upcycled
from paddle_moe.models.decoder.layers import sparse_mlp
from paddle_moe.models.decoder.model import CausalLM
from paddle_moe.models.files.stored import local_shard_of
from paddle_moe.models.gpt2.model import GPT2MLP, GPT2LMHeadModel, GPT2Model
from paddle_moe.moe.layer import MoELayer
from paddle_moe.moe.mlp import GatedMLP
from paddle_moe.moe.policy import MoEPolicy
from paddle_moe.sharding import lazy_init
from paddle_moe.sharding.earlier_optimizers import retire
from paddle_moe.sharding.engine import layout_of, shard_model
from paddle_moe.sharding.gather import gathered
from paddle_moe.sharding.stages import is_here

_Model = TypeVar("_Model", GPT2Model, GPT2LMHeadModel, CausalLM)


class _UpcyclingSpec(NamedTuple):
    """Says where a kind of model has its dense MLPs, and how to make MoE layers of them."""

    config: Any  # that the model has afterwards
    blocks: nn.LayerList
    hidden_size: int
    sources: dict[str, str]  # for each of the experts' weights, the dense MLP's
    is_plain: Callable[[nn.Layer], bool]
    make: Callable[[nn.Layer], MoELayer]  # takes the dense MLP


def upcycle(
    model: _Model,
    num_experts: int,
    top_k: int,
    every: int = 1,
    *,
    seed: int = 0,
    z_loss: bool = False,
) -> _Model:
    """Replaces dense MLPs by MoE layers, in place. Call it before making the optimizer.

    Each expert starts as a copy of the MLP, so the logits stay the same until it is trained. The
    model may be sharded already. Then every rank must call it, gathers one dense MLP at a time, and
    builds only its own shard of the experts.

    A `CausalLM` changes its family, and must fit the new one:

    - `llama`, `mistral` and `ministral` become `mixtral`, which needs `every=1` and no biases.
    - `granite` becomes `granitemoe`, which needs `every=1`, and allows biases only in attention.
    - `qwen3` becomes `qwen3_moe`.
    - `ernie4_5` becomes `ernie4_5_moe`, which needs `use_bias` to be false.
    - `qwen2` and `helium` cannot be upcycled, nor can a model with a sliding window in only some
      layers.

    Args:
        model: A dense GPT-2 or `CausalLM`.
        num_experts: How many experts each new layer has.
        top_k: How many of them each token goes to.
        every: Only each `every`-th block is changed.
        seed: Initializes the routers, identically on all ranks.
        z_loss: Whether the new layers also compute the router z-loss.

    Returns:
        The same model.

    Raises:
        TypeError: The model is of another class.
        ValueError: It has experts already, an MLP has been changed, or the arguments do not fit it.
    """
    if not isinstance(model, GPT2Model | GPT2LMHeadModel | CausalLM):
        raise TypeError(
            f"model must be one of paddle_moe's GPT-2s or a CausalLM, not {type(model).__name__}."
        )
    layout, before = layout_of(model), model.parameters()
    with collectives.failing_together(world_of(layout)):
        if _checks.integer("num_experts", num_experts) < _checks.integer("top_k", top_k):
            raise ValueError(f"top_k={top_k} is more than num_experts={num_experts}. Lower it.")
        every, seed = _checks.integer("every", every), _checks.integer("seed", seed, least=0)
        z_loss = _checks.flag("z_loss", z_loss) or getattr(model, "records_z_loss", False)
        find = _of_decoder if isinstance(model, CausalLM) else _of_gpt2
        spec = find(model, int(num_experts), int(top_k), every, z_loss)
        if every > len(spec.blocks):
            raise ValueError(f"every={every} is more than the {len(spec.blocks)} layers. Lower it.")
        chosen = list(spec.blocks)[every - 1 :: every]
        own = list(filter(is_here, chosen))
        for mlp in (each.mlp for each in own):
            if not spec.is_plain(mlp) or set(mlp.state_dict()) != set(spec.sources.values()):
                raise ValueError("An MLP has been changed. Upcycle first, and then change it.")
    arguments = [int(num_experts), int(top_k), every, seed, z_loss]
    if len(collectives.all_gather_distinct(arguments, world_of(layout))) > 1:
        raise ValueError("The ranks upcycle in different ways. Give all the same arguments.")
    dtype = dtype_name(own[0].mlp.parameters()[0]) if own else "float32"
    layers = lazy_init.build(lambda: nn.LayerList([spec.make(each.mlp) for each in own]), dtype)
    if layout is not None:
        shard_model(layers, layout, MoEPolicy, is_stage=True)
    random, successors = np.random.default_rng(seed), dict(zip(map(id, own), layers, strict=True))
    for block in chosen:
        router = random.normal(0.0, spec.config.initializer_range, (spec.hidden_size, num_experts))
        if is_here(block):
            _fill(successors[id(block)], router, block.mlp, spec.sources, layout)
    for block, layer in zip(own, layers, strict=True):
        if not block.mlp.training:
            layer.eval()
        block.mlp = layer
    if isinstance(model, CausalLM):
        model.config, model.records_z_loss = spec.config, z_loss
    remember_names(model)
    retire(before, model.parameters(), "upcycle")
    return model


def _of_decoder(
    model: Any, num_experts: int, top_k: int, every: int, z_loss: bool
) -> _UpcyclingSpec:
    config = upcycled(model.config, num_experts, top_k, every)
    return _UpcyclingSpec(
        config,
        model.layers,
        config.hidden_size,
        {"w1": "up_proj.weight", "w2": "down_proj.weight"},
        lambda mlp: isinstance(mlp, GatedMLP) and mlp.activation == config.hidden_act,
        lambda _: sparse_mlp(config, z_loss),
    )


def _of_gpt2(model: Any, num_experts: int, top_k: int, every: int, z_loss: bool) -> _UpcyclingSpec:
    if any(isinstance(each, MoELayer) for each in model.sublayers()):
        raise ValueError("The model is upcycled already. Upcycle it only once.")
    config = model.config
    make = partial(MoELayer, config.n_embd, config.inner_size, num_experts, top_k, z_loss=z_loss)
    return _UpcyclingSpec(
        config,
        getattr(model, "transformer", model).h,
        config.n_embd,
        {"w1": "c_fc.weight", "b1": "c_fc.bias", "w2": "c_proj.weight", "b2": "c_proj.bias"},
        lambda mlp: isinstance(mlp, GPT2MLP),
        lambda mlp: make(activation=config.activation_function, dropout=mlp.dropout.p),
    )


def _fill(
    layer: MoELayer,
    router: NDArray[Any],
    mlp: nn.Layer,
    sources: dict[str, str],
    layout: Layout | None,
) -> None:
    own = live_entries(mlp)
    dense = own if layout is None else gathered(own, layout)
    with lazy_init.filling(layer.router.weight) as values:
        values[...] = router
    for name, source in sources.items():
        stacked = getattr(layer.experts, name)
        shard = local_shard_of(stacked)
        copies = np.broadcast_to(tensor_files.view(dense[source]), shard.whole_shape)
        with lazy_init.filling(stacked) as local:
            for there, here in shard.boxes():
                local[here] = copies[there]
        stacked.stop_gradient = own[source].stop_gradient
