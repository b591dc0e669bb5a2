"""Tensor-parallel layers, and the policies that put them into a model."""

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
from paddle_moe.sharding.shards import split_experts, split_parameter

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
    "register_policy",
    "split_experts",
    "split_parameter",
]
