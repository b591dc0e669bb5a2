"""Listens to Paddle's auto-parallel, which drops attributes and cannot step every optimizer.

`dist.shard_tensor` and `dist.shard_layer` make new parameters, without `is_expert` and the like.
Once the process has made a clip, an optimizer or a layout of ours, those are carried over.
"""

from paddle_moe._paddle.optimizers import Optimizer, option_of, param_groups
from paddle_moe._paddle.patches import after_sharding_parameter, before_sharding_optimizer
from paddle_moe.layout.spec import copy_attributes


def watch() -> None:
    after_sharding_parameter(copy_attributes)
    before_sharding_optimizer(_require_shardable)


def _require_shardable(optimizer: Optimizer, has_stage: bool) -> None:
    if option_of(optimizer, {}, "muon_version") is not None:
        raise NotImplementedError(
            "Muon needs whole matrices, and does not work under dist.shard_optimizer. Use AdamW "
            "there, or shard the model by a paddle_moe.Layout and use DistributedOptimizer."
        )
    if has_stage and param_groups(optimizer):
        raise NotImplementedError(
            "Paddle's ShardingStage1 to 3 take no parameter groups. Give the optimizer "
            "model.parameters(), with apply_decay_param_fun and lr_ratio for what differs between "
            "them, or call dist.shard_optimizer without a stage."
        )
