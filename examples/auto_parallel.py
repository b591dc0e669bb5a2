"""Trains an MoE of DistTensors on a dp x ep mesh, with the fused clip, parameter groups and AdamW.

python -m paddle.distributed.launch --nproc_per_node 4 examples/auto_parallel.py

On 2 ranks, or in one process without the launcher, it prints the same numbers.
"""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed import Replicate, Shard

import paddle_moe as pm

WIDTH, EXPERTS, TOP_K = 16, 4, 2
CAPACITY = 6  # the tokens of a sequence that one expert takes. It drops later ones.


class MoE(nn.Layer):
    """Routes each token to its top-k experts, which are stacked on the first axis of a weight."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias_attr=False)
        self.up = self.create_parameter([EXPERTS, WIDTH, 2 * WIDTH])
        self.down = self.create_parameter([EXPERTS, 2 * WIDTH, WIDTH])

    def forward(self, x: Tensor) -> Tensor:
        """The axes are B sequences of S tokens, E experts and their capacity C."""
        scores = nn.functional.softmax(self.router(x))
        chosen = (scores >= scores.topk(TOP_K)[0][:, :, -1:]).astype(x.dtype).detach()
        place = (chosen.cumsum(1) * chosen).transpose([2, 0, 1]).unsqueeze(2)  # [E, B, 1, S]
        places = paddle.arange(1, CAPACITY + 1, dtype=x.dtype).unsqueeze(1)
        dispatch = (place == places).astype(x.dtype)  # [E, B, C, S]
        tokens = (dispatch @ x.unsqueeze(0)).flatten(1, 2)  # [E, B * C, WIDTH]
        outputs = nn.functional.silu(tokens @ self.up) @ self.down
        outputs = outputs.reshape([EXPERTS, -1, CAPACITY, WIDTH])
        combine = dispatch * scores.transpose([2, 0, 1]).unsqueeze(2)
        return x + paddle.matmul(combine, outputs, transpose_x=True).sum(0)


def over(mesh: dist.ProcessMesh, axis: str | None) -> list[dist.Placement]:
    """Returns the placements that shard a tensor's first dimension over one axis of the mesh."""
    return [Shard(0) if name == axis else Replicate() for name in mesh.dim_names]


def network(mesh: dist.ProcessMesh | None) -> nn.Sequential:
    """Makes the model: on the mesh, or whole in one process."""
    paddle.seed(0)
    model = nn.Sequential(nn.LayerNorm(WIDTH), MoE(), nn.Linear(WIDTH, WIDTH))
    moe = model[1]
    if mesh is not None:
        moe.up = dist.shard_tensor(moe.up, mesh, over(mesh, "ep"))
        moe.down = dist.shard_tensor(moe.down, mesh, over(mesh, "ep"))
    for weight in (moe.up, moe.down):  # after shard_tensor, which makes new parameters
        weight.is_expert = weight.is_stacked = True
    return model


def loss_at(step: int, model: nn.Layer, mesh: dist.ProcessMesh | None) -> Tensor:
    x = paddle.to_tensor(np.random.default_rng(step).normal(size=(4, 10, WIDTH)), "float32")
    if mesh is not None:
        x = dist.shard_tensor(x, mesh, over(mesh, "dp"))
    return paddle.square(model(x) - paddle.sin(x)).mean()


def train(model: nn.Layer, mesh: dist.ProcessMesh | None, steps: int = 30) -> list[dict]:
    """Returns each step's gradient norms by label."""
    clip, history = pm.ClipGradByGlobalNorm(0.25), []
    groups = pm.create_param_groups(model, 0.1, exempt_norms_and_biases=True)
    optimizer = pm.optimizer.AdamW(0.01, parameters=groups, grad_clip=clip)
    if mesh is not None:
        optimizer = dist.shard_optimizer(optimizer)
    for step in range(steps):
        loss = loss_at(step, model, mesh)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        history.append(clip.norms)
        mean = (loss if mesh is None else dist.unshard_dtensor(loss)).item()
        norms = f"gradient norm {clip.last_norm:.4f}, of the experts {clip.norms['expert']:.4f}"
        print(f"step {step + 1}: loss {mean:.4f}, {norms}")
    return history


if __name__ == "__main__":
    grid = None
    if (ranks := dist.get_world_size()) > 1:
        dist.init_parallel_env()
        grid = dist.ProcessMesh(np.arange(ranks).reshape(-1, 2), dim_names=["dp", "ep"])
    train(network(grid), grid)
