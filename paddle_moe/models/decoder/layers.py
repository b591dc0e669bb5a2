"""Defines the decoder's layers. Attention and norms have Hugging Face's names."""

from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe._paddle.operators import rms_norm
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import cast, has_forward_hooks, widened
from paddle_moe.comm import autograd
from paddle_moe.layout.layout import Layout
from paddle_moe.models.attention import attend
from paddle_moe.models.batches import TokenBatch
from paddle_moe.models.decoder.config import CausalLMConfig
from paddle_moe.models.decoder.rotary import rotate
from paddle_moe.moe.layer import MoELayer, call_mlp
from paddle_moe.moe.mlp import GatedMLP, linear
from paddle_moe.sharding.shards import declare_parts


@dataclass(frozen=True)
class BlockInputs:
    """Holds what every block needs beside the hidden states: the batch and its rotary angles."""

    batch: TokenBatch
    angles: tuple[Tensor, Tensor]


def _entering(tensor: Tensor, layout: Layout | None) -> Tensor:
    """Has backward sum the gradients of what each tp rank applies to its own heads."""
    return tensor if layout is None else autograd.enter(tensor, layout.tp_group)


def _is_plain(layer: nn.Layer) -> bool:
    return (
        type(layer) is nn.Linear and "forward" not in vars(layer) and not has_forward_hooks(layer)
    )


class RMSNorm(nn.Layer):
    """Normalizes by the root mean square, which it computes in fp32 at least."""

    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight = self.create_parameter([size], default_initializer=nn.initializer.Constant(1))
        self.weight.is_norm, self.epsilon = True, epsilon
        self.layout: Layout | None = None  # if it is applied to split heads

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon}

    def forward(self, x: Tensor) -> Tensor:
        weight = _entering(self.weight, self.layout)
        with without_auto_cast():
            if (fused := rms_norm(x, weight, self.epsilon)) is not None:
                return fused
            wide = widened(x)
            normed = wide * paddle.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon)
            return cast(normed * widened(weight), x.dtype)


class Attention(nn.Layer):
    """Computes grouped-query attention with rotary positions, over this rank's heads."""

    def __init__(self, config: CausalLMConfig, window: int | None) -> None:
        super().__init__()
        self.sliding_window = window
        heads, shared, size = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
        )
        self.head_dim, self.rotates_neighbours = size, config.family.rotates_neighbours
        self.scale = config.attention_multiplier or size**-0.5
        self.checkpoint_settings = {"head_dim": size, "rotates_neighbours": self.rotates_neighbours}
        options = (config.attention_bias, config.initializer_range)
        self.q_proj = linear(config.hidden_size, heads * size, *options)
        self.k_proj = linear(config.hidden_size, shared * size, *options)
        self.v_proj = linear(config.hidden_size, shared * size, *options)
        has_bias = config.attention_bias and config.family.biases_output
        self.o_proj = linear(heads * size, config.hidden_size, has_bias, config.initializer_range)
        for each in (self.q_proj, self.k_proj, self.v_proj):
            declare_parts(each.weight, head_size=size)
        if config.family.normalises_heads:
            self.q_norm = RMSNorm(size, config.rms_norm_eps)
            self.k_norm = RMSNorm(size, config.rms_norm_eps)
        self.dropout = nn.Dropout(config.attention_dropout)
        self.layout: Layout | None = None
        self.copied_heads: tuple[int, ...] = ()  # those it uses, if it has all keys and values

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}

    def forward(self, x: Tensor, context: BlockInputs) -> Tensor:
        entered = _entering(x, self.layout)  # once for the three projections
        shared = (self._shared(each, x, entered) for each in (self.k_proj, self.v_proj))
        projected = self.q_proj(entered), *shared
        query, key, value = (each.reshape([*x.shape[:2], -1, self.head_dim]) for each in projected)
        if hasattr(self, "q_norm"):
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = (
            rotate(each, context.angles, self.rotates_neighbours) for each in (query, key)
        )
        batch = context.batch.within(self.sliding_window)
        return self.o_proj(attend(query, key, value, batch, self.scale, self.dropout))

    def _shared(self, projection: nn.Layer, x: Tensor, entered: Tensor) -> Tensor:
        if not self.copied_heads:
            return projection(entered)

        def own(whole: Tensor) -> Tensor:
            heads = paddle.split(
                _entering(whole, self.layout), whole.shape[-1] // self.head_dim, -1
            )
            return paddle.concat([heads[index] for index in self.copied_heads], -1)

        if not _is_plain(projection):  # so an adapter runs, and gets whole gradients
            return own(projection(x))
        bias = None if projection.bias is None else own(projection.bias)
        return functional.linear(entered, own(projection.weight), bias)


def dense_mlp(config: CausalLMConfig, inner: int) -> GatedMLP:
    options = (config.hidden_act, config.mlp_bias, config.initializer_range)
    return GatedMLP(config.hidden_size, inner, *options)


def sparse_mlp(config: CausalLMConfig, z_loss: bool) -> MoELayer:
    layer = MoELayer(
        config.hidden_size,
        config.moe_intermediate_size,
        config.num_experts,
        config.num_experts_per_tok,
        gated=True,
        activation=config.hidden_act,
        bias=False,
        renormalize=config.norm_topk_prob,
        correction_bias=config.family.has_correction_bias,
        z_loss=z_loss,
        initializer_range=config.initializer_range,
    )
    if config.family.has_float32_router:
        layer.router.keep_float32()
    if shared := config.moe_num_shared_experts:  # apart, as they may have biases and the others not
        layer.shared_experts = dense_mlp(config, shared * config.moe_intermediate_size)
    return layer


class Block(nn.Layer):
    """Runs one pre-norm transformer layer: attention, and then a dense MLP or an MoE layer."""

    def __init__(
        self, config: CausalLMConfig, index: int, window: int | None, z_loss: bool
    ) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, window)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        if config.is_sparse(index):
            self.mlp = sparse_mlp(config, z_loss)
        else:
            self.mlp = dense_mlp(config, config.intermediate_size)
        self.residual_multiplier = config.residual_multiplier

    def forward(self, x: Tensor, context: BlockInputs) -> Tensor:
        x = x + scaled(self.self_attn(self.input_layernorm(x), context), self.residual_multiplier)
        added = call_mlp(self.mlp, self.post_attention_layernorm(x), context.batch.mask)
        return x + scaled(added, self.residual_multiplier)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
