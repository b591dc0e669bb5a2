"""Provides tensor-parallel layers, and the policies that put them into a model."""

from paddle_moe.sharding.experts import declare_experts
from paddle_moe.sharding.layers import (
    ColumnParallelLinear,
    ParallelDropout,
    RowParallelLinear,
    VocabParallelCrossEntropy,
    VocabParallelEmbedding,
    VocabParallelHead,
)
from paddle_moe.sharding.policy import (
    ModulePolicyDescription,
    Policy,
    SubModuleReplacementDescription,
    register_policy,
)
from paddle_moe.sharding.shards import declare_parts, split_experts, split_parameter
from paddle_moe.sharding.stages import is_here

__all__ = [
    "ColumnParallelLinear",
    "ModulePolicyDescription",
    "ParallelDropout",
    "Policy",
    "RowParallelLinear",
    "SubModuleReplacementDescription",
    "VocabParallelCrossEntropy",
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "declare_experts",
    "declare_parts",
    "is_here",
    "register_policy",
    "split_experts",
    "split_parameter",
]
