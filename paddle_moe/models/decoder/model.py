"""Assembles the decoder into a language model, and initializes it alike on every layout."""

import itertools
import os
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from zlib import crc32

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_moe import _checks, _shutdown
from paddle_moe._paddle.tensors import is_lazy, widened
from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.layout import Layout, require_layout, world_of
from paddle_moe.layout.names import remember_names
from paddle_moe.layout.shard import Box
from paddle_moe.layout.spec import spec_of
from paddle_moe.models import resizing
from paddle_moe.models.batches import TokenBatch
from paddle_moe.models.decoder.config import CausalLMConfig, with_vocab_size
from paddle_moe.models.decoder.families import SCALARS, naming_of
from paddle_moe.models.decoder.layers import Block, BlockInputs, RMSNorm, scaled
from paddle_moe.models.decoder.rotary import Rotary
from paddle_moe.models.files import export, loading
from paddle_moe.models.files.stored import FileNaming, local_shard_of
from paddle_moe.models.language_model import LanguageModel, through_blocks
from paddle_moe.models.output import LMHead
from paddle_moe.moe.layer import MoELayer
from paddle_moe.moe.mlp import normal
from paddle_moe.sharding import lazy_init
from paddle_moe.sharding.embedding import Embedding, require_in_vocabulary
from paddle_moe.sharding.engine import shard_model
from paddle_moe.sharding.lazy_init import filling

_Self = TypeVar("_Self", bound="CausalLM")
_VALUES_A_BLOCK = 1 << 18


class CausalLM(LanguageModel):
    """Implements a decoder-only language model of a Hugging Face family, dense or with experts.

    The config's `model_type` chooses the family:

    - `llama`, `mistral`, `ministral`, `qwen2`, `qwen3`, `granite`, `helium` and `ernie4_5` are
      dense.
    - `mixtral` and `granitemoe` have experts in every layer.
    - `qwen3_moe` and `ernie4_5_moe` have experts in all or some layers. ERNIE also has shared
      experts and a correction bias.

    A new model has the same weights on every layout, for one `paddle.seed` on rank 0.
    `CausalLMPolicy` says how it is sharded, and which adapters it takes.

    In bf16 and fp16, attention is flash attention (`flashmask_attention`, from Paddle 3 on), with
    or without a mask or dropout. In fp32, or where the GPU has no such kernel for the head size, it
    keeps a `length x length` matrix for each head. On a GPU the norms use the fused `rms_norm`.

    Args:
        config: The model's family and sizes.
        layout: If given, every rank must make the model, and builds only its own shards.
        dtype: The type of the weights, by default Paddle's default dtype.
        recompute: Whether to use activation recomputation (checkpointing), where each block keeps
            only its input and runs again in backward. You can also set it later, as an attribute.
        z_loss: Whether its MoE layers also compute the router z-loss.

    Raises:
        ValueError: The layout does not fit the model, or the ranks pass different configs.
    """

    def __init__(
        self,
        config: CausalLMConfig,
        *,
        layout: Layout | None = None,
        dtype: Any = None,
        recompute: bool = False,
        z_loss: bool = False,
    ) -> None:
        super().__init__()
        self.companions: dict[str, bytes] = {}  # the small files that it has come with
        self.origin: list[int] | None = None  # identifies the weights that it was loaded from
        if layout is not None:
            require_layout(layout)
        is_left_unfilled = is_lazy()  # for the caller to fill
        with collectives.failing_together(world_of(layout)):
            _checks.instance("config", config, CausalLMConfig, "a CausalLMConfig")
            self.config, self.records_z_loss = config, _checks.flag("z_loss", z_loss)
            self.recompute = _checks.flag("recompute", recompute)
            dtype = loading.name_of_dtype(dtype)
            self._add_layers() if is_left_unfilled else lazy_init.build(self._add_layers, dtype)
        if layout is not None:
            loading.require_same([config.to_dict(), dtype], layout.world)
            shard_model(self, layout)
        if not is_left_unfilled:
            _initialize(self, world_of(layout))

    def _add_layers(self: _Self) -> _Self:
        config, z_loss = self.config, self.records_z_loss
        deviation, shape = config.initializer_range, (config.vocab_size, config.hidden_size)
        self.embed_tokens = Embedding(*shape, weight_attr=normal(deviation))
        blocks = [Block(config, *each, z_loss) for each in enumerate(config.sliding_windows())]
        self.layers = nn.LayerList(blocks)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        tied = config.tie_word_embeddings
        self.lm_head = LMHead(self.embed_tokens.weight, tied, deviation, config.head_bias)
        self._rotary = Rotary(config.rope_parameters, config.head_dim)
        remember_names(self)
        return self

    @classmethod
    def from_pretrained(
        cls: type[_Self],
        name_or_path: str | os.PathLike[str],
        *,
        layout: Layout | None = None,
        dtype: Any = "float32",
        revision: str | None = None,
        progress: bool = True,
        recompute: bool = False,
        z_loss: bool = False,
        **changes: Any,
    ) -> _Self:
        """Loads a model from a folder or from the Hugging Face hub. It needs the `models` extra.

        The folder has `config.json` and one or more safetensors files of any float type. Experts
        may be stacked, as transformers 5 can write them, and keys may lack the `model.` prefix.
        ERNIE's multi-token prediction (`mtp`) tensors are not read, and so are not exported.

        Args:
            name_or_path: A folder, or a name on the Hugging Face hub.
            layout: If given, the model comes sharded, and every rank must make this call. A rank
                reads only its own shards, and needs little more memory than they take. A download
                still fetches all files, once for each cache.
            dtype: "float32", "bfloat16", "float16" or "float64". Correction biases and ERNIE's
                routers stay in fp32 at least.
            revision: The hub's branch, tag or commit. With a folder it gives a warning.
            progress: Whether rank 0 shows a progress bar on standard error. False also hides the
                hub's bars and its log of requests during this call.
            recompute: Whether to use activation recomputation.
            z_loss: Whether the MoE layers also compute the router z-loss.
            **changes: Override fields of the config, as in `attention_dropout=0.1`.

        Returns:
            The model, in eval mode.

        Raises:
            OSError: The folder or the hub does not give the model's files.
            ValueError: The config is not supported (see `CausalLMConfig`), which shows before any
                weights are downloaded. Or the weights do not fit it, or the ranks load different
                models.
        """
        options: dict[str, Any] = {"z_loss": True} if _checks.flag("z_loss", z_loss) else {}
        options |= {"recompute": True} if _checks.flag("recompute", recompute) else {}
        read_config = partial(CausalLMConfig.from_json_file, **changes)
        request = loading.LoadRequest(name_or_path, revision, read_config, dtype, progress)
        return loading.load(lambda config: cls(config, **options), request, layout)

    def set_state_dict(self, state_dict: dict[str, Any], *others: Any, **options: Any) -> Any:
        """Loads weights as Paddle does, and converts a bf16 or fp16 weight for an fp32 router."""
        state = dict(state_dict)
        for name, weight in self.named_parameters():
            saved = state.get(name)
            is_wide = spec_of(weight).gate and weight.dtype == paddle.float32
            if is_wide and isinstance(saved, Tensor | np.ndarray):
                state[name] = widened(paddle.to_tensor(saved))
        return super().set_state_dict(state, *others, **options)

    set_dict = load_dict = set_state_dict

    @_shutdown.saving()
    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Exports a folder that transformers loads. On a sharded model every rank must call it.

        It works from any layout, and the folder is complete when the call returns on any rank. A
        model without a layout is written whole by each rank that calls it. To resume training, use
        `save_checkpoint` instead.

        - The tokenizer and the generation config that the model came with go along, including chat
          templates and the tokenizer's own code.
        - The folder holds the old model or the new one, wherever an export stops, and a concurrent
          load gets one of them. The switch uses hard and symbolic links. On a file system without
          those, export to a new folder.
        - Exports to one folder take turns, by the lock file `.export.lock`. Each removes what a
          killed export has left.

        An export loses no file of yours. It records its files' checksums in `.export.json`, so copy
        that file with the folder. What is in the folder already is treated like this:

        - Unchanged files of an earlier export are replaced or deleted.
        - A config and weights without `.export.json`, as from the hub, are replaced. The targets of
          links into the hub's cache stay.
        - A tokenizer or a generation config that you or the hub put there or changed is kept.
        - Where the export would lose your edits or weights, or pair this model with another model's
          tokenizer, all ranks raise. Move that file, or use another folder.
        - Any other file is kept.

        Args:
            folder: Where to write, on a file system that all ranks share.

        Raises:
            FileExistsError: The export would lose a file of yours. Nothing has changed.
            ValueError: The config no longer describes the model, as after you add an adapter. Or
                the ranks' configs, or their replicas of a weight or a buffer, differ.
        """
        export.save(self, lambda: CausalLM(self.config), Path(folder).expanduser())

    def resize_token_embeddings(
        self, new_num_tokens: int, pad_to_multiple_of: int | None = None
    ) -> None:
        """Grows or shrinks the vocabulary. On a sharded model every rank must call it.

        It resizes the embedding and the head, keeps them tied if they were, and sets
        `config.vocab_size`. A new row is the mean of the table's old rows, with the same bits on
        every layout. transformers also adds a little noise. The ranks that hold a table gather all
        of it for a moment.

        - Call it before you make the optimizer, or that raises a `RuntimeError` at its next step.
          Also call it before `DataParallel`, or an adapter on the embedding or the head.
        - To resume from a checkpoint, resize in the same way before you load it.
        - An export brings the tokenizer that the model came with, so save your larger one into that
          folder.

        Args:
            new_num_tokens: The new `vocab_size`.
            pad_to_multiple_of: Rounds that up.

        Raises:
            ValueError: The ranks give different sizes, the padding token would be lost, or the
                embedding, the head or the model has been wrapped.
        """
        ends, config_for = [self.embed_tokens, self.lm_head], partial(with_vocab_size, self.config)
        self.config = resizing.resize(self, ends, new_num_tokens, pad_to_multiple_of, config_for)

    def naming(self, keys: Collection[str] = ()) -> FileNaming:
        return naming_of(self.config.family, keys)

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        config = self.config
        scalars = {
            name: getattr(config, name) for name in SCALARS if name in config.family.defaults
        }
        return {**self._rotary.parameters, "pad_token_id": config.pad_token_id, **scalars}

    @property
    def blocks(self) -> nn.LayerList:
        return self.layers

    @property
    def hidden_size(self) -> int:
        return self.config.hidden_size

    def batch_of(self, *tensors: Tensor | None, **named: Tensor) -> TokenBatch:
        return TokenBatch(*tensors, **named, padding_sees_itself=False)

    def hidden_states(self, batch: TokenBatch, x: Tensor | None) -> Tensor:
        x = scaled(self._embed(batch.ids), self.config.embedding_multiplier) if x is None else x
        wide = "float64" if x.element_size() > 4 else "float32"
        context = BlockInputs(batch, self._rotary.angles(batch.positions, wide))
        return self.norm(through_blocks(self.layers, x, context, self.recompute))

    def logits_of(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head(scaled(hidden_states, 1 / self.config.logits_scaling))

    def update_balance(self, rate: float = 0.001) -> None:
        """Calls `MoELayer.update_balance` on each layer with a correction bias, as ERNIE's have.

        Args:
            rate: How far each expert's bias moves.
        """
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


def _initialize(model: nn.Layer, world: Group) -> None:
    """Draws this rank's shards of the initial weights. Every rank must call it.

    Each rank draws one number from Paddle, and rank 0's is the seed. Each block of a weight has a
    generator of its own, seeded by the weight's name and the block's place, so a rank can skip
    those of which it holds nothing.
    """
    seed = collectives.all_gather_json(paddle.randint(2**31 - 1, shape=[1]).item(), world)[0]
    deviation = np.float32(model.config.initializer_range)
    with collectives.patiently(world):
        for name, weight in model.named_parameters():
            spec, shard = spec_of(weight), local_shard_of(weight)
            key = crc32(name.encode())
            with filling(weight) as local:
                if weight.ndim == 1:
                    local[...] = 1 if spec.norm else 0
                    continue
                for number, block in enumerate(_random_blocks(shard.whole_shape)):
                    if pairs := list(shard.overlaps(block)):
                        random = np.random.default_rng([seed, key, number])
                        values = random.standard_normal(
                            [s.stop - s.start for s in block], np.float32
                        )
                        values *= deviation
                        for inside, here in pairs:
                            local[here] = values[inside]


def _random_blocks(shape: tuple[int, ...]) -> Iterator[Box]:
    """Runs of a matrix's rows, for each matrix of a stack."""
    *stack, rows, columns = shape
    step = -(-_VALUES_A_BLOCK // columns)
    for *matrix, start in itertools.product(*map(range, stack), range(0, rows, step)):
        own = slice(start, min(start + step, rows)), slice(0, columns)
        yield *(slice(at, at + 1) for at in matrix), *own
