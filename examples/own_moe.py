"""Trains a plain Paddle MoE on any layout, and resumes from the checkpoint of any other."""

import argparse
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

import paddle_moe as pm
from paddle_moe import sharding


class AllToAll(paddle.autograd.PyLayer):  # sends x[r] to rank r of the group
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, x = group, x.detach().contiguous()
        if group.backend.lower() == "gloo":  # which has no all-to-all
            dist.all_gather(everything := [], x, group)
            return paddle.stack([each[group.rank] for each in everything])
        dist.alltoall_single(in_tensor=x, out_tensor=(out := paddle.empty_like(x)), group=group)
        return out

    backward = staticmethod(lambda ctx, gradient: AllToAll.forward(ctx, gradient, ctx.group))


class Attention(nn.Layer):  # 4 query heads, and 2 each for keys and values
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 32)
        sharding.declare_parts(self.up.weight, [32, 16, 16], head_size=8)  # [q | k | v]

    def forward(self, x: Tensor) -> Tensor:
        heads = self.up(x).reshape([0, 0, -1, 8]).transpose([0, 2, 1, 3])
        n, length = heads.shape[1] // 4, x.shape[1]  # under tp, this rank has only some heads
        q, k, v = (each.reshape([0, n, -1, length, 8]) for each in heads.split([2 * n, n, n], 1))
        future = paddle.full([length, length], -1e4, q.dtype).triu(1)
        mixed = nn.functional.softmax(q.matmul(k, transpose_y=True) / 8**0.5 + future).matmul(v)
        return self.down(mixed.transpose([0, 3, 1, 2, 4]).flatten(2))


class MLP(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(32, 48), nn.Linear(24, 32)
        sharding.declare_parts(self.up.weight, 2)  # [gate | up]

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(x).split(2, -1)
        return self.down(nn.functional.silu(gate) * up)


@sharding.register_policy(Attention)
@sharding.register_policy(MLP)
class ColumnThenRow(sharding.Policy):
    def module_policy(self) -> dict[type[nn.Layer], sharding.ModulePolicyDescription]:
        kinds = {"up": sharding.ColumnParallelLinear, "down": sharding.RowParallelLinear}
        layers = [sharding.SubModuleReplacementDescription(*each) for each in kinds.items()]
        return {type(self.model): sharding.ModulePolicyDescription(sub_module_replacement=layers)}


class Block(nn.Layer):  # attention, and then the top 2 of 4 experts
    def __init__(self, layout: pm.Layout) -> None:
        super().__init__()
        self.attention, self.router, self.group = Attention(), nn.Linear(32, 4), layout.ep_group
        every, n = [MLP() for _ in range(4)], 4 // layout.ep  # all, so that ep changes no seed
        own = every[layout.ep_rank * n : (layout.ep_rank + 1) * n]
        self.experts = sharding.declare_experts(nn.LayerList(own), layout)

    def exchange(self, x: Tensor) -> Tensor:
        return AllToAll.apply(x, self.group) if self.group.nranks > 1 else x

    def forward(self, x: Tensor) -> Tensor:
        tokens = (x := x + self.attention(x)).flatten(0, 1)
        scores = nn.functional.softmax(self.router(tokens))
        gates = (scores * (scores >= scores.topk(2)[0][:, 1:]).astype(x.dtype)).T
        most = (gates > 0).sum(1).max()  # every expert gets that many rows, some with a gate of 0
        if self.group.nranks > 1:
            dist.all_reduce(most, dist.ReduceOp.MAX, self.group)
        gates, rows = gates.topk(int(most))
        sent = tokens.gather(rows.flatten()).reshape([self.group.nranks, -1, int(most), 32])
        parts = zip(self.experts, self.exchange(sent).unbind(1), strict=True)
        results = self.exchange(paddle.stack([expert(own) for expert, own in parts], 1))
        results = results.reshape([-1, 32]) * gates.reshape([-1, 1])
        return tokens.index_add(rows.flatten(), 0, results).reshape(x.shape)


def build(layout: pm.Layout) -> nn.Layer:
    paddle.seed(0)
    parts = {"embed": nn.Embedding(50, 32), "first": Block(layout), "second": Block(layout)}
    return pm.shard_model(nn.Sequential(*parts.items(), ("head", nn.Linear(32, 50))), layout)


def loss_of(model: nn.Layer, step: int, layout: pm.Layout) -> Tensor:
    ids = (paddle.arange(8 * 7).reshape([8, 7]) * 3 + step).split(layout.dp)[layout.dp_rank] % 50
    return nn.functional.cross_entropy(model(ids[:, :-1]).astype("float32"), ids[:, 1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the checkpoint, which is resumed if it exists")
    for degree in ("tp", "ep", "sharding"):
        parser.add_argument(f"--{degree}", type=int, default=1)
    folder = (degrees := vars(parser.parse_args())).pop("folder")
    model = build(layout := pm.Layout(**degrees))
    clip, groups = pm.ClipGradByGlobalNorm(1.0), pm.create_param_groups(model, weight_decay=0.1)
    adamw = pm.optimizer.AdamW(0.003, parameters=groups, grad_clip=clip)
    optimizer = pm.optimizer.DistributedOptimizer(adamw, layout)
    first = pm.load_checkpoint(folder, model, optimizer)["step"] if folder.exists() else 0
    for step in range(first, first + 5):
        loss_of(model, step, layout).backward()
        optimizer.step()
        optimizer.clear_grad()
        print(f"step {step}: gradient norm {clip.last_norm:.4f}\n" * (layout.rank == 0), end="")
    pm.save_checkpoint(folder, model, optimizer, extras={"step": first + 5})
