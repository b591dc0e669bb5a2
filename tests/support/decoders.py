"""Tiny models of every family that CausalLM reads."""

import numpy as np
import paddle

import paddle_moe as pm
from paddle_moe.models import CausalLM, CausalLMConfig
from support.models import ids, own_slice, randomise
from support.tensors import pairs

SIZES = {
    "vocab_size": 31,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 50.0}
GRANITE_1B = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_SENTENCE = [1318, 46612, 1118, 277, 328, 322, 19212, 30, 461, 810, 33768, 322, 7216, 24122]
GRANITE_SENTENCE += [1597, 1531, 13408, 32]
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
GRANITE |= {"attention_multiplier": 0.2, "logits_scaling": 1.5}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "head_dim": 8, "pad_token_id": 7},
    "qwen3": {"head_dim": 6, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 12},
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True, **GRANITE},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 12},
}

# These add no layer of their own, so only the comparisons with transformers go through them.
EVERY_FAMILY = FAMILIES | {
    "mistral": {"sliding_window": 3},
    "ministral": {"sliding_window": 4, "head_dim": 8},
    "qwen2": {"tie_word_embeddings": True},
    "granite": {"attention_bias": True, **GRANITE},
    "ernie4_5": {"head_dim": 8},
    "helium": {"head_dim": 4, "attention_bias": True, "mlp_bias": True},
}


def fields_of(family, **changes):
    return SIZES | EVERY_FAMILY[family] | changes


def tiny_decoder(family, seed=0, **changes):
    model = randomise(CausalLM(CausalLMConfig(family, **fields_of(family, **changes))), seed)
    for weight in (each for name, each in model.named_parameters() if "norm" in name):
        weight.set_value(weight + 1)
    for bias in model.buffers():
        bias.set_value(np.random.default_rng(seed).normal(0, 0.1, bias.shape).astype("f"))
    return model


def load(folder, **options):
    return CausalLM.from_pretrained(folder, progress=False, **options)


def plain_batch():
    return {"input_ids": ids(), "labels": ids()}


def padded_batch():
    """On the left, on the right, not at all and on both sides."""
    places = np.arange(9)
    mask = np.stack([places >= 3, places < 5, places >= 0, (places >= 1) & (places < 8)])
    positions = (mask.cumsum(1) - 1).clip(0) + np.arange(4)[:, None] * (places > 5)
    labels = np.where(mask, ids().numpy(), -100)
    arrays = {"attention_mask": mask.astype("int64"), "position_ids": positions, "labels": labels}
    return {"input_ids": ids()} | {name: paddle.to_tensor(each) for name, each in arrays.items()}


def forward(model, batch, layout):
    return model(**{name: own_slice(each, layout) for name, each in batch.items()})


def norm_of(model, layout):
    pm.sync_gradients(model.parameters(), layout)
    clip = pm.ClipGradByGlobalNorm(np.inf, layout=layout)
    clip(pairs([each for each in model.parameters() if not each.stop_gradient]))
    return clip.last_norm
