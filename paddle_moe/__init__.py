"""The same gradient norm on any parallel layout, at memory speed."""

from paddle_moe import _paddle as _paddle  # first: it says what to do if Paddle is missing
from paddle_moe import ops, optimizer
from paddle_moe.clip import ClipGradByGlobalNorm, ClipGradForMOEByGlobalNorm
from paddle_moe.groups import create_param_groups, split_params_into_different_groups_for_optimizer
from paddle_moe.ops import get_num_threads, set_num_threads
from paddle_moe.parallel.inspection import check_replicas, describe
from paddle_moe.parallel.layout import Layout
from paddle_moe.parallel.sync import sync_gradients

__version__ = "0.1.0"

__all__ = [
    "ClipGradByGlobalNorm",
    "ClipGradForMOEByGlobalNorm",
    "Layout",
    "check_replicas",
    "create_param_groups",
    "describe",
    "get_num_threads",
    "ops",
    "optimizer",
    "set_num_threads",
    "split_params_into_different_groups_for_optimizer",
    "sync_gradients",
]
