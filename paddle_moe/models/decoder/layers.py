"""The decoder's layers. Attention and norms have Hugging Face's names."""

from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe._paddle.operators import HAS_ATTENTION, rms_norm
from paddle_moe._paddle.tensors import cast, widened
from paddle_moe.comm import autograd
from paddle_moe.layout.layout import Layout
from paddle_moe.models.decoder.config import CausalLMConfig
from paddle_moe.models.decoder.rotary import rotate
from paddle_moe.moe.layer import MoELayer
from paddle_moe.moe.mlp import GatedMLP, linear


@dataclass(frozen=True)
class Context:
    """What all layers know of a batch. With no mask, each token sees itself and all before it."""

    angles: tuple[Tensor, Tensor]
    mask: Tensor | None = None
    bias: Tensor | None = None  # for the scores
    sees_any: Tensor | None = None  # 0 for padding that has no token before it


def _entering(tensor: Tensor, layout: Layout | None) -> Tensor:
    """Has backward sum the gradients of what each tp rank applies to its own heads."""
    return tensor if layout is None else autograd.enter(tensor, layout.tp_group)


class RMSNorm(nn.Layer):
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
    def __init__(self, config: CausalLMConfig) -> None:
        super().__init__()
        heads, shared, size = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
        )
        self.head_dim, self.rotates_neighbours = size, config.family.rotates_neighbours
        self.checkpoint_settings = {"head_dim": size, "rotates_neighbours": self.rotates_neighbours}
        options = (config.attention_bias, config.initializer_range)
        self.q_proj = linear(config.hidden_size, heads * size, *options)
        self.k_proj = linear(config.hidden_size, shared * size, *options)
        self.v_proj = linear(config.hidden_size, shared * size, *options)
        self.o_proj = linear(heads * size, config.hidden_size, *options)
        if config.family.normalises_heads:
            self.q_norm = RMSNorm(size, config.rms_norm_eps)
            self.k_norm = RMSNorm(size, config.rms_norm_eps)
        self.dropout = nn.Dropout(config.attention_dropout)
        self.layout: Layout | None = None
        self.copied_heads: tuple[int, ...] = ()  # those it uses, if it has all keys and values

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = _entering(x, self.layout)  # once for the three projections
        projected = self.q_proj(x), self._shared(self.k_proj, x), self._shared(self.v_proj, x)
        query, key, value = (each.reshape([*x.shape[:2], -1, self.head_dim]) for each in projected)
        if hasattr(self, "q_norm"):
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = (
            rotate(each, context.angles, self.rotates_neighbours) for each in (query, key)
        )
        bias = None if context.bias is None else cast(context.bias, query.dtype)
        # Its dropout would draw the same masks on tp ranks that are seeded alike.
        if HAS_ATTENTION and not (self.training and self.dropout.p):
            mixed = functional.scaled_dot_product_attention(
                query, key, value, bias, is_causal=bias is None
            )
        else:
            mixed = self._attend(query, key, value, bias)
        mixed = mixed.reshape([*x.shape[:2], -1])
        if context.sees_any is not None:
            mixed = mixed * cast(context.sees_any, mixed.dtype)
        return self.o_proj(mixed)

    def _shared(self, projection: nn.Layer, x: Tensor) -> Tensor:
        if not self.copied_heads:
            return projection(x)

        def own(whole: Tensor) -> Tensor:
            heads = paddle.split(
                _entering(whole, self.layout), whole.shape[-1] // self.head_dim, -1
            )
            return paddle.concat([heads[index] for index in self.copied_heads], -1)

        bias = None if projection.bias is None else own(projection.bias)
        return functional.linear(x, own(projection.weight), bias)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        batch, length, heads, size = query.shape
        query, key, value = (each.transpose([0, 2, 1, 3]) for each in (query, key, value))
        grouped = [batch, key.shape[1], -1]  # the queries that share a key head, as its rows
        scores = paddle.matmul(query.reshape([*grouped, size]) * size**-0.5, key, transpose_y=True)
        if bias is None:
            bias = paddle.triu(paddle.full([length, length], float("-inf"), scores.dtype), 1)
        scores = widened(scores.reshape([batch, heads, length, length]) + bias)
        weights = self.dropout(cast(functional.softmax(scores), value.dtype))
        mixed = paddle.matmul(weights.reshape([*grouped, length]), value)
        return mixed.reshape([batch, heads, length, size]).transpose([0, 2, 1, 3])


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
    def __init__(self, config: CausalLMConfig, index: int, z_loss: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        if config.is_sparse(index):
            self.mlp = sparse_mlp(config, z_loss)
        else:
            self.mlp = dense_mlp(config, config.intermediate_size)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context)
        normed, is_sparse = self.post_attention_layernorm(x), isinstance(self.mlp, MoELayer)
        return x + (self.mlp(normed, context.mask) if is_sparse else self.mlp(normed))
