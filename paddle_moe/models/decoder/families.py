"""Describes each family of models: its config fields, its switches and its tensors' names.

In transformers' files, a matrix is `[out, in]`, gate and up are apart, and every expert has its
own. Files that stack the experts have gate above up.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from paddle import Tensor

from paddle_moe.layout.shard import Box
from paddle_moe.models.files.stored import HEAD, FileNaming, StoredTensor, local_shard_of, swapped

EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True, kw_only=True)
class Family:
    """Says how one `model_type` differs from the others, in its config, layers and files."""

    architecture: str
    # All the fields that it has, in its own spelling, with what a config.json without them means.
    defaults: dict[str, Any]
    rope_theta: float = 1e4
    # Where it spells a field of ours otherwise. The first spelling is the one that is written.
    spellings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Fields of ours that its config lacks, where its layers differ from our default.
    fixed: dict[str, Any] = field(default_factory=dict)
    # The fields of a sliding window that it reads, with their defaults.
    window: dict[str, Any] = field(default_factory=dict)
    biases_output: bool = True  # or attention_bias leaves out o_proj
    normalises_heads: bool = False
    rotates_neighbours: bool = False  # or else a head's two halves
    has_correction_bias: bool = False
    has_float32_router: bool = False
    moe_name: str = "mlp"
    expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stack_names: tuple[str, ...] = ()  # in their place, if the files stack the experts
    router_name: str = "gate"
    statics_name: str = "moe_statics"
    ignored_tensors: str = r"(.*\.)?rotary_emb\.inv_freq"
    upcycles_to: str | None = None


SCALARS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "head_dim": None,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_PLAIN = _COMMON | {
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "attention_dropout": 0.0,
}
_LLAMA = _PLAIN | {"attention_bias": False, "mlp_bias": False}
_MISTRAL = _PLAIN | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_QWEN = _PLAIN | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "bos_token_id": None,
    "eos_token_id": None,
}
_ERNIE = _COMMON | {
    "vocab_size": 103424,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "use_bias": False,
}
_GRANITE = dict.fromkeys(SCALARS, 1.0)
_EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_USE_BIAS: dict[str, tuple[str, ...]] = {"attention_bias": ("use_bias",), "mlp_bias": ("use_bias",)}
# transformers takes a Mistral that has layer_types for a Ministral.
_MISTRAL_WINDOW = {"sliding_window": 4096, "layer_types": None}
_QWEN_WINDOW = _MISTRAL_WINDOW | {"use_sliding_window": False, "max_window_layers": 28}

FAMILIES = {
    "llama": Family(architecture="LlamaForCausalLM", defaults=_LLAMA, upcycles_to="mixtral"),
    "mistral": Family(
        architecture="MistralForCausalLM",
        defaults=_MISTRAL,
        window=_MISTRAL_WINDOW,
        upcycles_to="mixtral",
    ),
    "ministral": Family(
        architecture="MinistralForCausalLM",
        defaults=_MISTRAL,
        window=_MISTRAL_WINDOW,
        upcycles_to="mixtral",
    ),
    "qwen2": Family(
        architecture="Qwen2ForCausalLM",
        defaults=_QWEN,
        fixed={"attention_bias": True},
        window=_QWEN_WINDOW,
        biases_output=False,
    ),
    "qwen3": Family(
        architecture="Qwen3ForCausalLM",
        defaults=_QWEN | {"attention_bias": False, "head_dim": 128},
        window=_QWEN_WINDOW,
        normalises_heads=True,
        upcycles_to="qwen3_moe",
    ),
    "granite": Family(
        architecture="GraniteForCausalLM", defaults=_LLAMA | _GRANITE, upcycles_to="granitemoe"
    ),
    "ernie4_5": Family(
        architecture="Ernie4_5ForCausalLM",
        defaults=_ERNIE
        | {
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 18,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "head_dim": 128,
        },
        rope_theta=5e5,
        spellings=_USE_BIAS,
        rotates_neighbours=True,
        upcycles_to="ernie4_5_moe",
    ),
    "helium": Family(
        architecture="HeliumForCausalLM",
        defaults=_LLAMA
        | {
            "vocab_size": 48000,
            "hidden_size": 2560,
            "intermediate_size": 7040,
            "num_hidden_layers": 24,
            "num_attention_heads": 20,
            "num_key_value_heads": 20,
            "head_dim": 128,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-8,
            "pad_token_id": 3,
        },
        rope_theta=1e5,
        biases_output=False,
        rotates_neighbours=True,
    ),
    "mixtral": Family(
        architecture="MixtralForCausalLM",
        defaults=_MISTRAL | _EIGHT_EXPERTS | {"rms_norm_eps": 1e-5},
        rope_theta=1e6,
        spellings={
            "num_experts": ("num_local_experts", "num_experts"),
            "moe_intermediate_size": ("intermediate_size",),
        },
        window={"sliding_window": None},
        moe_name="block_sparse_moe",
        expert_names=("w1", "w3", "w2"),
    ),
    "granitemoe": Family(
        architecture="GraniteMoeForCausalLM",
        defaults=_PLAIN | _EIGHT_EXPERTS | _GRANITE | {"attention_bias": False},
        spellings={
            "num_experts": ("num_local_experts",),
            "moe_intermediate_size": ("intermediate_size",),
        },
        moe_name="block_sparse_moe",
        stack_names=("input_linear.weight", "output_linear.weight"),
        router_name="router.layer",
    ),
    "qwen3_moe": Family(
        architecture="Qwen3MoeForCausalLM",
        defaults=_QWEN
        | {
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        spellings={"num_experts": ("num_experts", "num_local_experts")},
        window={"sliding_window": 4096, "use_sliding_window": False},
        normalises_heads=True,
    ),
    "ernie4_5_moe": Family(
        architecture="Ernie4_5_MoeForCausalLM",
        defaults=_ERNIE
        | {
            "hidden_size": 2560,
            "intermediate_size": 12288,
            "num_hidden_layers": 28,
            "num_attention_heads": 20,
            "num_key_value_heads": 4,
            "moe_num_experts": 64,
            "moe_k": 6,
            "moe_intermediate_size": 1536,
            "moe_num_shared_experts": 2,
            "moe_layer_start_index": 1,
            "moe_layer_end_index": -1,
            "moe_layer_interval": 1,
        },
        rope_theta=5e5,
        spellings=_USE_BIAS
        | {
            "head_bias": ("use_bias",),
            "num_experts": ("moe_num_experts", "num_experts"),
            "num_experts_per_tok": ("moe_k", "num_experts_per_tok"),
            "decoder_sparse_step": ("moe_layer_interval",),
        },
        rotates_neighbours=True,
        has_correction_bias=True,
        has_float32_router=True,
        ignored_tensors=r".*mtp.*|(.*\.)?rotary_emb\.inv_freq",
    ),
}

# What transformers 5 writes with `save_original_format=False`.
AS_IN_MEMORY: dict[str, Any] = {
    "moe_name": "mlp",
    "stack_names": ("experts.gate_up_proj", "experts.down_proj"),
    "statics_name": "gate.moe_statics",
}

# Fields that ask for maths that the decoder does not have, unless they are null or have this value.
NEUTRAL: dict[str, Any] = {
    "attention_chunk_size": None,
    "is_causal": True,
    "add_cross_attention": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "clip_qkv": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "router_jitter_noise": 0,
    "moe_gate_act": "softmax",
    "moe_norm_min": 1e-12,
    "quantization_config": None,
    "compression_config": None,
}
# Fields of transformers' configs that change nothing in a call, and go into an export.
CARRIED = {"use_cache", "pretraining_tp", "router_aux_loss_coef", "output_router_logits"}
# Fields about the files that a model came from, which an export would make untrue.
OF_THE_SOURCE = {
    *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version"),
    *("_name_or_path", "transformers_weights", "num_nextn_predict_layers"),
}


def naming_of(family: Family, keys: Collection[str]) -> FileNaming:
    if any(key.endswith(AS_IN_MEMORY["stack_names"]) for key in keys):
        family = dataclasses.replace(family, **AS_IN_MEMORY)

    def as_written(key: str) -> str:
        """A model that was saved without its head has no prefix."""
        bare = key.removeprefix("model.")
        return bare if bare in keys and key not in keys else key

    def stored_as(name: str, tensor: Tensor) -> Iterator[StoredTensor]:
        return (
            each._replace(key=as_written(each.key)) for each in _stored_as(name, tensor, family)
        )

    embedding = "embed_tokens.weight", as_written(EMBEDDING)
    return FileNaming(family.architecture, stored_as, *embedding, family.ignored_tensors)


def _stored_as(name: str, tensor: Tensor, family: Family) -> Iterator[StoredTensor]:
    shard = local_shard_of(tensor)
    whole = tuple(slice(0, size) for size in shard.whole_shape)

    def stored(key: str, box: Box = whole) -> StoredTensor:
        shape = tuple(axis.stop - axis.start for axis in box[-2:])
        is_transposed = len(shape) == 2 and key not in (EMBEDDING, HEAD)
        return StoredTensor(
            key, shape[::-1] if is_transposed else shape, tensor, box, is_transposed
        )

    def halves(gate: str, up: str, box: Box) -> Iterator[StoredTensor]:
        width = box[-1].stop // 2
        yield stored(gate, (*box[:-1], slice(0, width)))
        yield stored(up, (*box[:-1], slice(width, 2 * width)))

    key = name if name.startswith("lm_head.") else f"model.{name}"
    layer, _, inside = key.partition(".mlp.")
    moe = f"{layer}.{family.moe_name}"
    if inside == "router.weight":
        yield stored(f"{moe}.{family.router_name}.weight")
    elif inside == "correction.bias":
        bias = stored(f"{moe}.{family.statics_name}.e_score_correction_bias")
        yield bias._replace(shape=(1, *bias.shape))
    elif family.stack_names and inside in ("experts.w1", "experts.w2"):
        key = f"{moe}.{family.stack_names[inside.endswith('2')]}"
        yield StoredTensor(key, swapped(shard.whole_shape), tensor, whole, True)
    elif re.fullmatch(r"experts\.w[12]", inside):
        for expert in (index for span in shard.ranges[0] for index in range(*span)):
            gate, up, down = (f"{moe}.experts.{expert}.{n}.weight" for n in family.expert_names)
            box = (slice(expert, expert + 1), *whole[1:])
            yield from halves(gate, up, box) if inside.endswith("1") else [stored(down, box)]
    elif "up_proj." in inside:
        yield from halves(key.replace("up_proj", "gate_proj"), key, whole)
    else:
        yield stored(key)
