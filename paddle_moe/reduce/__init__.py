"""Reduces gradients over the ranks, for `sync_gradients` and `DistributedOptimizer`."""
