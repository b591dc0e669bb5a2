"""Provides fused versions of Paddle's optimizers, with the same arguments and state, and Muon.

bf16 and fp16 weights get fp32 master weights, unless `multi_precision=False` is passed.
"""

from paddle_moe.optimizer.distributed import DistributedOptimizer
from paddle_moe.optimizer.drop_ins import SGD, Adam, AdamW
from paddle_moe.optimizer.muon.optimizer import Muon

__all__ = ["SGD", "Adam", "AdamW", "DistributedOptimizer", "Muon"]
