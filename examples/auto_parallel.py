"""Trains a small network of DistTensors on a 2 x 2 mesh, with the fused clip and AdamW.

python -m paddle.distributed.launch --nproc_per_node 4 examples/auto_parallel.py
"""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import Replicate, Shard

import paddle_moe as pm


def network() -> nn.Sequential:
    paddle.seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))


def shard(model: nn.Sequential, mesh: dist.ProcessMesh) -> None:
    """The first layer by column and the second by row, over the mesh's second axis."""
    first, second = model[0], model[2]
    first.weight = dist.shard_tensor(first.weight, mesh, [Replicate(), Shard(1)])
    first.bias = dist.shard_tensor(first.bias, mesh, [Replicate(), Shard(0)])
    second.weight = dist.shard_tensor(second.weight, mesh, [Replicate(), Shard(0)])
    second.bias = dist.shard_tensor(second.bias, mesh, [Replicate(), Replicate()])


def loss_at(step: int, model: nn.Layer, mesh: dist.ProcessMesh | None) -> paddle.Tensor:
    x = paddle.to_tensor(np.random.default_rng(step).normal(size=(32, 16)), "float32")
    if mesh is not None:
        x = dist.shard_tensor(x, mesh, [Shard(0), Replicate()])
    return paddle.square(model(x) - paddle.sin(x)).mean()


def train(steps: int = 30) -> nn.Sequential:
    dist.init_parallel_env()
    mesh = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"])
    model, clip = network(), pm.ClipGradByGlobalNorm(0.25)
    shard(model, mesh)
    optimizer = pm.optimizer.AdamW(0.01, parameters=model.parameters(), grad_clip=clip)
    optimizer = dist.shard_optimizer(optimizer)
    for step in range(steps):
        loss = loss_at(step, model, mesh)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        mean = dist.unshard_dtensor(loss).item()
        print(f"step {step + 1}: loss {mean:.4f}, gradient norm {clip.last_norm:.4f}")
    return model


if __name__ == "__main__":
    train()
