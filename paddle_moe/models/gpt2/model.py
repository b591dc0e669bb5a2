"""GPT-2, with Hugging Face's parameter names."""

from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe.layout.names import remember_names
from paddle_moe.models.batches import require_batch, require_positions, visible_tokens
from paddle_moe.models.gpt2.config import GPT2Config
from paddle_moe.models.gpt2.pretrained import Pretrained
from paddle_moe.models.head import LMHead, predict
from paddle_moe.models.output import GPT2Output, output_of
from paddle_moe.moe.activations import ACTIVATIONS, first_name_of
from paddle_moe.moe.layer import MoELayer
from paddle_moe.moe.mlp import normal
from paddle_moe.sharding.bounds import require_below, require_in_vocabulary
from paddle_moe.sharding.embedding import Embedding


def _projection(config: GPT2Config, inputs: int) -> nn.Linear:
    """Back into the residual stream, and so smaller the more layers add to it."""
    return nn.Linear(
        inputs, config.n_embd, normal(config.initializer_range / (2 * config.n_layer) ** 0.5)
    )


def _layer_norm(config: GPT2Config) -> nn.LayerNorm:
    norm = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
    norm.weight.is_norm = norm.bias.is_norm = True
    return norm


class GPT2Attention(nn.Layer):
    def __init__(self, config: GPT2Config, index: int) -> None:
        super().__init__()
        self.num_heads, self.head_dim = config.n_head, config.n_embd // config.n_head
        self.split_size = config.n_embd
        self.checkpoint_settings = {"n_head": config.n_head}  # which no shape gives away
        self.scale = self.head_dim**-0.5 if config.scale_attn_weights else 1.0
        self.scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, normal(config.initializer_range))
        self.c_proj = _projection(config, config.n_embd)
        self.attn_dropout = nn.Dropout(config.attn_pdrop)
        self.resid_dropout = nn.Dropout(config.resid_pdrop)

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        return {"scale": self.scale}

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        batch, length, _ = x.shape
        heads = self.c_attn(x).reshape([batch, length, 3, self.num_heads, self.head_dim])
        query, key, value = paddle.unbind(heads.transpose([2, 0, 3, 1, 4]))
        scores = paddle.matmul(query * self.scale, key, transpose_y=True)
        weights = self.attn_dropout(functional.softmax(scores + bias.astype(scores.dtype)))
        mixed = paddle.matmul(weights, value).transpose([0, 2, 1, 3])
        return self.resid_dropout(self.c_proj(mixed.reshape([batch, length, self.split_size])))


class GPT2MLP(nn.Layer):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, config.inner_size, normal(config.initializer_range))
        self.c_proj = _projection(config, config.inner_size)
        self.act = ACTIVATIONS[config.activation_function]
        self.dropout = nn.Dropout(config.resid_pdrop)

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        return {"activation": first_name_of(self.act)}

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.c_proj(self.act(self.c_fc(x))))


class GPT2Block(nn.Layer):
    def __init__(self, config: GPT2Config, index: int) -> None:
        super().__init__()
        self.ln_1, self.attn = _layer_norm(config), GPT2Attention(config, index)
        self.ln_2, self.mlp = _layer_norm(config), GPT2MLP(config)

    def forward(self, x: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.attn(self.ln_1(x), bias)
        normed = self.ln_2(x)
        return x + (self.mlp(normed, mask) if isinstance(self.mlp, MoELayer) else self.mlp(normed))


class GPT2Model(Pretrained):
    """The transformer without a head. `model(ids).last_hidden_state` is its result."""

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        start = config.initializer_range
        self.wte = Embedding(config.vocab_size, config.n_embd, weight_attr=normal(start))
        self.wpe = Embedding(config.n_positions, config.n_embd, weight_attr=normal(start))
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.LayerList([GPT2Block(config, index) for index in range(config.n_layer)])
        self.ln_f = _layer_norm(config)
        remember_names(self)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
    ) -> GPT2Output:
        """Runs the model. Without `position_ids`, positions count from the left, padding too."""
        require_batch("input_ids", input_ids, like=input_ids)
        length = input_ids.shape[1]
        positions = _positions(position_ids, input_ids, self.config.n_positions)
        if isinstance(self.wte, nn.Embedding):  # a parallel one checks for itself
            require_in_vocabulary("The ids", input_ids, self.config.vocab_size)
        with without_auto_cast():
            visible = visible_tokens(input_ids, attention_mask)
            if attention_mask is not None:  # padding sees itself, so no row of the softmax is empty
                visible = paddle.maximum(visible, paddle.eye(length, dtype="float32"))
            bias = paddle.log(visible)
        x = self.drop(self.wte(input_ids) + self.wpe(positions))
        for block in self.h:
            x = block(x, bias, attention_mask)
        return output_of(self.ln_f(x), (block.mlp for block in self.h))


class GPT2LMHeadModel(Pretrained):
    """GPT-2 as a language model.

    Labels are shifted inside, and -100 is ignored. On a sharded model, while gradients are being
    recorded, `loss` is weighted so that its average over `dp` is the mean over all counted tokens.
    `return_logits=False` saves gathering the logits from the `tp` ranks.
    """

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.transformer = GPT2Model(config)
        self.lm_head = LMHead(
            self.transformer.wte.weight, config.tie_word_embeddings, config.initializer_range
        )
        remember_names(self)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        return_logits: bool = True,
    ) -> GPT2Output:
        output = self.transformer(input_ids, attention_mask, position_ids=position_ids)
        if labels is not None:
            require_batch("labels", labels, like=input_ids)
        return predict(self, output, labels, return_logits)


def _positions(position_ids: Tensor | None, input_ids: Tensor, n_positions: int) -> Tensor:
    if position_ids is None:
        if (length := input_ids.shape[1]) > n_positions:
            raise ValueError(
                f"The sequences have {length} tokens, but n_positions={n_positions}. "
                "Cut them shorter."
            )
        return paddle.arange(length)
    require_positions(position_ids, input_ids)
    remedy = f"Give every token, padding too, a position from 0 to {n_positions - 1}."
    require_below(
        "position_ids",
        position_ids,
        n_positions,
        lambda bad: f"{bad}, but n_positions={n_positions}. {remedy}",
    )
    return position_ids
