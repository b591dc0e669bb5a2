"""GPT-2 and a mixture-of-experts layer, with their sharding policies."""

from paddle_moe.models.config import GPT2Config
from paddle_moe.models.gpt2 import GPT2LMHeadModel, GPT2Model, GPT2Output
from paddle_moe.models.policies import GPT2LMHeadModelPolicy, GPT2ModelPolicy, GPT2Policy
from paddle_moe.moe.layer import MoELayer

__all__ = [
    "GPT2Config",
    "GPT2LMHeadModel",
    "GPT2LMHeadModelPolicy",
    "GPT2Model",
    "GPT2ModelPolicy",
    "GPT2Output",
    "GPT2Policy",
    "MoELayer",
]
