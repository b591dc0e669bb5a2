"""Muon, and Paddle's optimizers with the same arguments and state, each over all tensors at once.

Weights of a half type get float32 masters, unless `multi_precision=False` is passed.
"""

from paddle_moe.optimizer.distributed import DistributedOptimizer
from paddle_moe.optimizer.drop_ins import SGD, Adam, AdamW
from paddle_moe.optimizer.muon.optimizer import Muon

__all__ = ["SGD", "Adam", "AdamW", "DistributedOptimizer", "Muon"]
