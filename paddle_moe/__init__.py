"""Gradient clipping, fused optimizers and MoE models that train alike on any parallel layout."""

from paddle_moe import _paddle as _paddle  # first: it says what to do if Paddle is missing

# isort: split
from paddle_moe import clip as clip  # before `interop`, which stands between its core and its class

# isort: split
from paddle_moe import adaptive, models, ops, optimizer, sharding
from paddle_moe.checkpoint import load_checkpoint, save_checkpoint
from paddle_moe.clip import ClipGradByGlobalNorm, ClipGradForMOEByGlobalNorm
from paddle_moe.clip.gradient_norms import gradient_norms
from paddle_moe.layout.describe import describe
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.replica_check import check_replicas
from paddle_moe.models import MoELayer
from paddle_moe.models.upcycling import upcycle
from paddle_moe.ops import get_num_threads, set_num_threads
from paddle_moe.optimizer.groups import (
    create_param_groups,
    split_params_into_different_groups_for_optimizer,
)
from paddle_moe.reduce.reducer import sync_gradients
from paddle_moe.sharding.engine import shard_model
from paddle_moe.sharding.gather import gather_state_dict
from paddle_moe.sharding.mlp import (
    merge_mlp_1_param,
    merge_mlp_2_param,
    shard_mlp_1_param,
    shard_mlp_2_param,
    sharded_intermediate_dim,
)

__version__ = "0.1.0"

__all__ = [
    "ClipGradByGlobalNorm",
    "ClipGradForMOEByGlobalNorm",
    "Layout",
    "MoELayer",
    "adaptive",
    "check_replicas",
    "create_param_groups",
    "describe",
    "gather_state_dict",
    "get_num_threads",
    "gradient_norms",
    "load_checkpoint",
    "merge_mlp_1_param",
    "merge_mlp_2_param",
    "models",
    "ops",
    "optimizer",
    "save_checkpoint",
    "set_num_threads",
    "shard_mlp_1_param",
    "shard_mlp_2_param",
    "shard_model",
    "sharded_intermediate_dim",
    "sharding",
    "split_params_into_different_groups_for_optimizer",
    "sync_gradients",
    "upcycle",
]
