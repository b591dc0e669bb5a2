"""GPT-2, with Hugging Face's parameter names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe import _checks
from paddle_moe.models.config import GPT2Config
from paddle_moe.models.pretrained import Pretrained
from paddle_moe.moe.activations import ACTIVATIONS, first_name_of
from paddle_moe.moe.layer import MoELayer
from paddle_moe.parallel import collectives
from paddle_moe.parallel.parameters import remember_names
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.layers import (
    IGNORED_LABEL,
    VocabParallelCrossEntropy,
    VocabParallelHead,
    require_in_vocabulary,
)


@dataclass(kw_only=True, init=False)
class GPT2Output(dict[str, Tensor]):
    """Also a dict of the fields that are set, since DataParallel finds tensors only in those."""

    last_hidden_state: Tensor
    logits: Tensor | None = None
    loss: Tensor | None = None
    aux_loss: Tensor | None = None  # the mean load-balancing loss of the MoE layers, if any
    tokens_per_expert: Tensor | None = None  # [MoE layers, experts], over the global batch

    def __init__(self, items: Any = None, /, **fields: Tensor | None) -> None:
        if items is not None:  # as Paddle's functions for nested results rebuild a dict
            _checks.instance("items", items, Iterator | Mapping, "a dict")
        for name, value in dict(items or {}, **fields).items():
            if name not in self.__dataclass_fields__:
                raise TypeError(f"GPT2Output has no field '{name}'.")
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.pop(name, None) if value is None else self.update({name: value})


def _normal(deviation: float) -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(0.0, deviation))


def _projection(config: GPT2Config, inputs: int) -> nn.Linear:
    """Back into the residual stream, and so smaller the more layers add to it."""
    return nn.Linear(
        inputs, config.n_embd, _normal(config.initializer_range / (2 * config.n_layer) ** 0.5)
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
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, _normal(config.initializer_range))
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
        self.c_fc = nn.Linear(config.n_embd, config.inner_size, _normal(config.initializer_range))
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
        self.wte = nn.Embedding(config.vocab_size, config.n_embd, weight_attr=_normal(start))
        self.wpe = nn.Embedding(config.n_positions, config.n_embd, weight_attr=_normal(start))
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
        """Without `position_ids`, positions count from the left, padding included."""
        _require_batch("input_ids", input_ids, like=input_ids)
        length = input_ids.shape[1]
        positions = _positions(position_ids, input_ids, self.config.n_positions)
        if isinstance(self.wte, nn.Embedding):  # a parallel one checks for itself
            require_in_vocabulary("The ids", input_ids, self.config.vocab_size)
        visible = paddle.tril(paddle.ones([length, length], "float32"))
        if attention_mask is not None:
            _require_batch("attention_mask", attention_mask, like=input_ids, integers=False)
            # Padding sees itself, so that no row of the softmax is empty.
            real = attention_mask.astype("bool").astype("float32").unsqueeze([1, 2])
            visible = paddle.maximum(visible * real, paddle.eye(length, dtype="float32"))
        bias = paddle.log(visible)
        x = self.drop(self.wte(input_ids) + self.wpe(positions))
        for block in self.h:
            x = block(x, bias, attention_mask)
        output = GPT2Output(last_hidden_state=self.ln_f(x))
        if experts := [block.mlp for block in self.h if isinstance(block.mlp, MoELayer)]:
            output.aux_loss = paddle.stack([each.aux_loss for each in experts]).mean()
            output.tokens_per_expert = paddle.stack([each.tokens_per_expert for each in experts])
        return output


class LMHead(nn.Layer):
    def __init__(self, config: GPT2Config, embedding: Tensor) -> None:
        super().__init__()
        tied, start = config.tie_word_embeddings, _normal(config.initializer_range)
        self.weight = (
            embedding if tied else self.create_parameter(embedding.shape, start, embedding.dtype)
        )

    def forward(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight, transpose_y=True)


class GPT2LMHeadModel(Pretrained):
    """GPT-2 as a language model.

    Labels are shifted inside, and -100 is ignored. On a sharded model, while gradients are being
    recorded, `loss` is weighted so that its average over `dp` is the mean over all counted tokens.
    `return_logits=False` saves gathering the logits from the `tp` ranks.
    """

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.transformer = GPT2Model(config)
        self.lm_head = LMHead(config, self.transformer.wte.weight)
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
        logits = self.lm_head(output.last_hidden_state)
        if labels is not None:
            _require_batch("labels", labels, like=input_ids)
            output.loss = self._loss(logits, labels.astype("int64"))
        if return_logits:
            is_split = isinstance(self.lm_head, VocabParallelHead)
            output.logits = self.lm_head.gather(logits) if is_split else logits
        return output

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        # Shifting the labels, and not the logits, saves a copy of those.
        ignored = paddle.full_like(labels, IGNORED_LABEL)
        targets = paddle.concat([labels, ignored], axis=1)[:, 1 : labels.shape[1] + 1]
        counted, layout = targets != IGNORED_LABEL, layout_of(self)
        if isinstance(self.lm_head, VocabParallelHead):
            losses = VocabParallelCrossEntropy(self.config.vocab_size, self.lm_head.layout)(
                logits, targets
            )
        else:
            require_in_vocabulary(
                "The labels", targets * counted.astype("int64"), self.config.vocab_size
            )
            wide = logits if logits.dtype == paddle.float64 else logits.astype("float32")
            losses = functional.cross_entropy(
                wide, targets, ignore_index=IGNORED_LABEL, reduction="none"
            )
        count = counted.astype(losses.dtype).sum()
        if layout is not None and paddle.is_grad_enabled():
            count = collectives.all_reduce(count.reshape([1]), layout.dp_group).sum() / layout.dp
        return losses.sum() / paddle.where(count > 0, count, paddle.ones_like(count))


def _positions(position_ids: Tensor | None, input_ids: Tensor, n_positions: int) -> Tensor:
    if position_ids is None:
        if (length := input_ids.shape[1]) > n_positions:
            raise ValueError(
                f"The sequences have {length} tokens, but n_positions={n_positions}. "
                "Cut them shorter."
            )
        return paddle.arange(length)
    is_shared = isinstance(position_ids, Tensor) and position_ids.shape[:1] == [1]
    _require_batch("position_ids", position_ids, like=input_ids[:1] if is_shared else input_ids)
    low, high = paddle.stack([position_ids.min(), position_ids.max()]).tolist()
    if low < 0 or high >= n_positions:
        raise ValueError(
            f"position_ids hold {low if low < 0 else high}, but n_positions={n_positions}. Give "
            f"every token, padding too, a position from 0 to {n_positions - 1}."
        )
    return position_ids


def _require_batch(name: str, tensor: Tensor, like: Tensor, integers: bool = True) -> None:
    _checks.instance(name, tensor, Tensor, "a paddle.Tensor")
    _checks.has_storage(name, tensor)
    if tensor.ndim != 2 or 0 in tensor.shape or tensor.shape != like.shape:
        raise ValueError(
            f"{name} has the shape {list(tensor.shape)}. It must be [batch, length], not empty, "
            "and the same for ids, mask, positions and labels."
        )
    if integers and tensor.dtype not in (paddle.int32, paddle.int64):
        raise TypeError(f"{name} has dtype {tensor.dtype}. Use int64 or int32.")
