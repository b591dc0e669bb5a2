"""Defines GPT-2's layers and models, with Hugging Face's parameter names and axes."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import paddle
from paddle import Tensor, nn

from paddle_moe import _checks, _shutdown
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout, world_of
from paddle_moe.layout.names import remember_names
from paddle_moe.models import adapters, resizing
from paddle_moe.models.attention import attend
from paddle_moe.models.batches import TokenBatch
from paddle_moe.models.files import export, loading
from paddle_moe.models.files.stored import HEAD, FileNaming, StoredTensor, local_shard_of
from paddle_moe.models.gpt2.config import GPT2Config
from paddle_moe.models.language_model import LanguageModel, through_blocks
from paddle_moe.models.output import CausalLMOutput, LMHead, moe_layers, output_of
from paddle_moe.moe.layer import MoELayer, call_mlp
from paddle_moe.moe.mlp import ACTIVATIONS, first_name_of, normal
from paddle_moe.sharding.embedding import Embedding, require_below, require_in_vocabulary
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.layers import AttributeKeepingLayer
from paddle_moe.sharding.shards import declare_parts

_Self = TypeVar("_Self", bound="PretrainedGPT2")
_PREFIX = "transformer."
_IGNORED = r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias|lm_head\.weight"


class PretrainedGPT2(AttributeKeepingLayer):
    """The base of both GPT-2 models, which loads and exports Hugging Face folders."""

    is_under_a_head = False

    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        _checks.instance("config", config, GPT2Config, "a GPT2Config")
        self.config = config
        self.companions: dict[str, bytes] = {}  # the small files that it has come with
        self.origin: list[int] | None = None  # identifies the weights that it was loaded from

    @classmethod
    def from_pretrained(
        cls: type[_Self],
        name_or_path: str | os.PathLike[str],
        *,
        layout: Layout | None = None,
        dtype: Any = None,
        revision: str | None = None,
        progress: bool = False,
        **changes: Any,
    ) -> _Self:
        """Loads a GPT-2 from a folder or from the hub, as `CausalLM.from_pretrained` does.

        The keys in the files may have the prefix `transformer.` or not.

        Args:
            name_or_path: A folder, or a name on the Hugging Face hub.
            layout: If given, every rank must make this call, and reads only its own shards.
            revision: The hub's branch, tag or commit.
            progress: Whether rank 0 shows a progress bar.
            dtype: The type of the weights, by default Paddle's default dtype.
            **changes: Override fields of the config, as in `resid_pdrop=0.0`.

        Returns:
            The model, in eval mode.

        Raises:
            OSError: The folder or the hub does not give the model's files.
            ValueError: The config is not supported, the weights do not fit it, or the ranks load
                different models.
        """

        def read_config(path: Path) -> GPT2Config:
            return dataclasses.replace(GPT2Config.from_json_file(path), **changes)

        request = loading.LoadRequest(name_or_path, revision, read_config, dtype, progress)
        return loading.load(cls, request, layout)

    @_shutdown.saving()
    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Exports a folder that transformers loads. On a sharded model every rank must call it.

        `CausalLM.save_pretrained` has the details. A GPT-2 with experts cannot be exported, since
        transformers has no such model.

        Args:
            folder: Where to write, on a file system that all ranks share.

        Raises:
            FileExistsError: The export would lose a file of yours. Nothing has changed.
            ValueError: The config no longer describes the model, or replicas have diverged.
        """
        with collectives.failing_together(world_of(layout_of(self))):
            if any(isinstance(layer, MoELayer) for layer in self.sublayers()):
                raise ValueError("transformers has no GPT-2 with MoE layers. Use save_checkpoint.")
        export.save(self, lambda: type(self)(self.config), Path(folder).expanduser())

    def resize_token_embeddings(
        self, new_num_tokens: int, pad_to_multiple_of: int | None = None
    ) -> None:
        """Grows or shrinks the vocabulary, as `CausalLM.resize_token_embeddings` does.

        On a sharded model every rank must call it. Call it before you make the optimizer.

        Args:
            new_num_tokens: The new `vocab_size`.
            pad_to_multiple_of: Rounds that up.

        Raises:
            ValueError: The ranks give different sizes, or the embedding, the
                head or the model has been wrapped.
        """
        body: Any = getattr(self, "transformer", self)
        if body is self and self.is_under_a_head:
            raise ValueError(
                "This GPT2Model is part of a GPT2LMHeadModel, whose head would keep its size. Call "
                "resize_token_embeddings on that."
            )
        self.config = body.config = resizing.resize(
            self,
            [body.wte] if body is self else [body.wte, self.lm_head],
            new_num_tokens,
            pad_to_multiple_of,
            lambda size: dataclasses.replace(self.config, vocab_size=size),
        )

    def naming(self, keys: Collection[str] = ()) -> FileNaming:
        """Files come with the prefix or without, whichever class has written them."""
        own = _PREFIX if hasattr(self, "transformer") else ""
        prefix = _PREFIX * any(key.startswith(_PREFIX) for key in keys) if keys else own

        def stored_as(name: str, tensor: Tensor) -> list[StoredTensor]:
            shape = local_shard_of(tensor).whole_shape
            key = name if not name.startswith(own) or name == HEAD else prefix + name[len(own) :]
            return [
                StoredTensor(key, shape, tensor, tuple(slice(0, size) for size in shape), False)
            ]

        return FileNaming(
            type(self).__name__, stored_as, f"{own}wte.weight", f"{prefix}wte.weight", _IGNORED
        )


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
    """Computes GPT-2's causal self-attention, from one fused QKV projection."""

    def __init__(self, config: GPT2Config, index: int) -> None:
        super().__init__()
        self.num_heads, self.head_dim = config.n_head, config.n_embd // config.n_head
        self.checkpoint_settings = {"n_head": config.n_head}  # which no shape gives away
        self.scale = self.head_dim**-0.5 if config.scale_attn_weights else 1.0
        self.scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, normal(config.initializer_range))
        declare_parts(self.c_attn.weight, 3, head_size=self.head_dim)
        self.c_proj = _projection(config, config.n_embd)
        self.attn_dropout = nn.Dropout(config.attn_pdrop)
        self.resid_dropout = nn.Dropout(config.resid_pdrop)

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        return {"scale": self.scale}

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        heads = self.c_attn(x).reshape([*x.shape[:2], 3, self.num_heads, self.head_dim])
        query, key, value = paddle.unbind(heads, 2)
        mixed = attend(query, key, value, batch, self.scale, self.attn_dropout)
        return self.resid_dropout(self.c_proj(mixed))


class GPT2MLP(nn.Layer):
    """Computes GPT-2's dense feed-forward layer."""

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
    """Runs one pre-norm transformer layer: attention, and then the MLP."""

    def __init__(self, config: GPT2Config, index: int) -> None:
        super().__init__()
        self.ln_1, self.attn = _layer_norm(config), GPT2Attention(config, index)
        self.ln_2, self.mlp = _layer_norm(config), GPT2MLP(config)

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        x = x + self.attn(self.ln_1(x), batch)
        return x + call_mlp(self.mlp, self.ln_2(x), batch.mask)


class GPT2Model(PretrainedGPT2):
    """Implements GPT-2 without a head. `model(ids).last_hidden_state` is its result.

    Args:
        config: A `GPT2Config`.
    """

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        start = config.initializer_range
        self.wte = Embedding(config.vocab_size, config.n_embd, weight_attr=normal(start))
        self.wpe = Embedding(config.n_positions, config.n_embd, weight_attr=normal(start))
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.LayerList([GPT2Block(config, index) for index in range(config.n_layer)])
        self.ln_f, self.recompute = _layer_norm(config), False
        remember_names(self)

    def forward(
        self,
        input_ids: Tensor | TokenBatch,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        entering: Tensor | None = None,
    ) -> CausalLMOutput:
        """Runs the model on one batch, and returns a `CausalLMOutput` without logits or a loss.

        The arguments are those of `CausalLM.forward`. `entering` is for `GPT2LMHeadModel`, which
        passes the hidden states that the previous pipeline stage has sent.
        """
        if not isinstance(batch := input_ids, TokenBatch):
            adapters.require_fit(self)
            batch = _batch_of(self.config, input_ids, attention_mask, None, position_ids)
        x = entering
        if x is None:
            if isinstance(self.wte, nn.Embedding):  # a parallel one checks for itself
                require_in_vocabulary("The ids", batch.ids, self.config.vocab_size)
            x = self.drop(self.wte(batch.ids) + self.wpe(batch.positions))
        x = self.ln_f(through_blocks(self.h, x, batch, self.recompute))
        return output_of(x, [] if batch is input_ids else moe_layers(self.h))


class GPT2LMHeadModel(PretrainedGPT2, LanguageModel):
    """Implements GPT-2 with a language-model head. You call and train it as you do a `CausalLM`.

    For a new model, every rank builds all weights, and `shard_model` then shards them.

    Args:
        config: A `GPT2Config`.
    """

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.transformer = GPT2Model(config)
        self.transformer.is_under_a_head = True
        self.lm_head = LMHead(
            self.transformer.wte.weight, config.tie_word_embeddings, config.initializer_range
        )
        remember_names(self)

    @property
    def recompute(self) -> bool:
        """Whether each block uses activation recomputation (checkpointing). You may set it."""
        return self.transformer.recompute

    @recompute.setter
    def recompute(self, is_on: bool) -> None:
        self.transformer.recompute = is_on

    @property
    def blocks(self) -> nn.LayerList:
        return self.transformer.h

    @property
    def hidden_size(self) -> int:
        return self.config.n_embd

    def batch_of(self, *tensors: Tensor | None, **named: Tensor) -> TokenBatch:
        return _batch_of(self.config, *tensors, **named)

    def hidden_states(self, batch: TokenBatch, x: Tensor | None) -> Tensor:
        return self.transformer(batch, entering=x).last_hidden_state

    def logits_of(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head(hidden_states)


def _batch_of(config: GPT2Config, *tensors: Tensor | None, **named: Tensor) -> TokenBatch:
    batch, limit = TokenBatch(*tensors, **named, padding_sees_itself=True), config.n_positions
    if batch.ends is not None:
        remedy = f"Give every token, padding too, a position from 0 to {limit - 1}."
        require_below(
            "position_ids",
            batch.positions,
            limit,
            lambda bad: f"{bad}, but n_positions={limit}. {remedy}",
        )
    elif (length := batch.ids.shape[1]) > limit:
        raise ValueError(
            f"The sequences have {length} tokens, but n_positions={limit}. Cut them shorter."
        )
    return batch
