"""Provides GPT-2, a decoder for current models, and the MoE layer, with their sharding policies."""

from paddle_moe.models.decoder.config import CausalLMConfig
from paddle_moe.models.decoder.model import CausalLM
from paddle_moe.models.decoder.policy import CausalLMPolicy
from paddle_moe.models.gpt2.config import GPT2Config
from paddle_moe.models.gpt2.model import GPT2LMHeadModel, GPT2Model
from paddle_moe.models.gpt2.policy import GPT2LMHeadModelPolicy, GPT2ModelPolicy, GPT2Policy
from paddle_moe.models.output import CausalLMOutput, StepResult
from paddle_moe.moe.layer import MoELayer

GPT2Output = CausalLMOutput  # its earlier name

__all__ = [
    "CausalLM",
    "CausalLMConfig",
    "CausalLMOutput",
    "CausalLMPolicy",
    "GPT2Config",
    "GPT2LMHeadModel",
    "GPT2LMHeadModelPolicy",
    "GPT2Model",
    "GPT2ModelPolicy",
    "GPT2Output",
    "GPT2Policy",
    "MoELayer",
    "StepResult",
]
