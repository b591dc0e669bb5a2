"""The reducer behind `sync_gradients` and `DistributedOptimizer`."""
