"""The decoder as a language model."""

import os
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe._paddle.tensors import widened
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.names import remember_names
from paddle_moe.layout.spec import spec_of
from paddle_moe.models.batches import require_batch, require_positions, visible_tokens
from paddle_moe.models.decoder import export, loading
from paddle_moe.models.decoder.config import CausalLMConfig
from paddle_moe.models.decoder.layers import Block, Context, RMSNorm
from paddle_moe.models.decoder.rotary import Rotary
from paddle_moe.models.head import LMHead, predict
from paddle_moe.models.output import GPT2Output, output_of
from paddle_moe.moe.layer import MoELayer
from paddle_moe.moe.mlp import normal
from paddle_moe.sharding.bounds import require_in_vocabulary
from paddle_moe.sharding.embedding import Embedding
from paddle_moe.sharding.marked import MarkedLayer

_Self = TypeVar("_Self", bound="CausalLM")


class CausalLM(MarkedLayer):
    """A Llama, Qwen3, Mixtral, Qwen3-MoE or ERNIE 4.5 MoE.

    It is called as `GPT2LMHeadModel` is, and gives the same fields. With `z_loss`, its MoE layers
    work that out too.
    """

    def __init__(self, config: CausalLMConfig, *, z_loss: bool = False) -> None:
        super().__init__()
        _checks.instance("config", config, CausalLMConfig, "a CausalLMConfig")
        self.config, self.records_z_loss = config, _checks.flag("z_loss", z_loss)
        deviation, shape = config.initializer_range, (config.vocab_size, config.hidden_size)
        self.embed_tokens = Embedding(*shape, weight_attr=normal(deviation))
        blocks = [Block(config, index, z_loss) for index in range(config.num_hidden_layers)]
        self.layers = nn.LayerList(blocks)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        tied = config.tie_word_embeddings
        self.lm_head = LMHead(self.embed_tokens.weight, tied, deviation, config.head_bias)
        self._rotary = Rotary(config.rope_parameters, config.head_dim)
        remember_names(self)

    @classmethod
    def from_pretrained(
        cls: type[_Self],
        name_or_path: str | os.PathLike[str],
        *,
        layout: Layout | None = None,
        dtype: Any = "float32",
        revision: str | None = None,
        progress: bool = True,
        z_loss: bool = False,
        **changes: Any,
    ) -> _Self:
        """Loads from a folder or the Hugging Face hub, in eval mode.

        With a `layout`, every rank must call it, and reads only its own part of the sharded model.
        `changes` override fields of the config, as in `attention_dropout=0.1`.
        """
        options = {"z_loss": True} if _checks.flag("z_loss", z_loss) else {}
        request = loading.Request(name_or_path, revision, changes, dtype, progress)
        return loading.load(lambda config: cls(config, **options), request, layout)

    def set_state_dict(self, state_dict: dict[str, Any], *others: Any, **options: Any) -> Any:
        """Loads weights, and takes a float32 router's in a half type too."""
        state = dict(state_dict)
        for name, weight in self.named_parameters():
            saved = state.get(name)
            is_wide = spec_of(weight).gate and weight.dtype == paddle.float32
            if is_wide and isinstance(saved, Tensor | np.ndarray):
                state[name] = widened(paddle.to_tensor(saved))
        return super().set_state_dict(state, *others, **options)

    set_dict = load_dict = set_state_dict

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers loads. On a sharded model every rank must call it."""
        export.save(self, lambda: CausalLM(self.config), Path(folder).expanduser())

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        return {**self._rotary.parameters, "pad_token_id": self.config.pad_token_id}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        return_logits: bool = True,
    ) -> GPT2Output:
        """Runs the model. Without `position_ids`, positions count from the left, padding too."""
        require_batch("input_ids", input_ids, like=input_ids)
        if labels is not None:
            require_batch("labels", labels, like=input_ids)
        if position_ids is None:
            position_ids = paddle.arange(input_ids.shape[1]).unsqueeze(0)
        require_positions(position_ids, input_ids)
        x = self._embed(input_ids)
        angles = self._rotary.angles(position_ids, "float64" if x.element_size() > 4 else "float32")
        context = Context(angles, attention_mask, *_masks(input_ids, attention_mask))
        for block in self.layers:
            x = block(x, context)
        output = output_of(self.norm(x), (block.mlp for block in self.layers))
        return predict(self, output, labels, return_logits)

    def update_balance(self, rate: float = 0.001) -> None:
        """Calls that of every MoE layer that has a correction bias, as ERNIE's do, if any."""
        for layer in self.sublayers():
            if isinstance(layer, MoELayer) and layer.correction_bias is not None:
                layer.update_balance(rate)

    def _embed(self, ids: Tensor) -> Tensor:
        if isinstance(self.embed_tokens, nn.Embedding):  # a parallel one checks for itself
            require_in_vocabulary("The ids", ids, self.config.vocab_size)
        x = self.embed_tokens(ids)
        if (padding := self.config.pad_token_id) is None:
            return x
        # Its row gets no gradient from here. Paddle's padding_idx would also read it as zeros.
        is_padding = (ids == padding % self.config.vocab_size).unsqueeze(-1).expand(x.shape)
        return paddle.where(is_padding, x.detach(), x)


def _masks(input_ids: Tensor, attention_mask: Tensor | None) -> tuple[Tensor, ...]:
    if attention_mask is None:
        return ()
    with without_auto_cast():
        visible = visible_tokens(input_ids, attention_mask)
        sees_any = visible.max(-1, keepdim=True)
        # No row of the softmax may be empty, even where its result is then dropped.
        return paddle.log(visible + (1 - sees_any)), sees_any.squeeze(1)
