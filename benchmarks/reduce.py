"""Times gradient reduction beside Paddle's: python tools/launch.py 2 benchmarks/reduce.py

It covers `sync_gradients` and `DistributedOptimizer`, with and without ZeRO. Backward is the
cheapest there is, a fill of each gradient, which flatters no ratio.
"""

from collections.abc import Callable
from math import prod
from typing import Any
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

import harness
import paddle_moe as pm
from harness import Call, Contender, Prepared, Table, Timing
from workloads import WORKLOADS, Shapes, shrunk


def race(rounds: int, **contenders: Contender) -> list[Timing]:
    # The first three steps also compare the replicas' weights.
    return list(harness.time_in_turns(contenders, rounds, warm_up=3).values())


def weights(shapes: Shapes, dtype: str = "float32") -> list[paddle.Tensor]:
    make = paddle.base.framework.EagerParamBase.from_tensor
    return [make(paddle.ones(shape, dtype)) for shape in shapes]


def forward(parameters: list[paddle.Tensor]) -> paddle.Tensor:
    return paddle.add_n([each.sum() for each in parameters])


def bare_all_reduce(shapes: Shapes) -> Call:
    flat = paddle.zeros([sum(map(prod, shapes))])
    return lambda: dist.all_reduce(flat)


def adamw(parameters: list[paddle.Tensor]) -> Any:
    clip = pm.ClipGradByGlobalNorm(1.0)
    return pm.optimizer.AdamW(parameters=parameters, grad_clip=clip)


def training(shapes: Shapes, wrap: Callable[[Any], Any]) -> Prepared:
    parameters = weights(shapes)
    optimizer = wrap(adamw(parameters))

    def prepare() -> Call:
        loss = forward(parameters)
        return lambda: (loss.backward(), optimizer.step(), optimizer.clear_grad())

    return Prepared(prepare)


def zero(sharding: int, **options: Any) -> Callable[[Any], Any]:
    return lambda inner: pm.optimizer.DistributedOptimizer(
        inner, pm.Layout(sharding=sharding), **options
    )


def time_sync(shapes: Shapes, rounds: int) -> list[object]:
    layout, ours, theirs = pm.Layout(), weights(shapes), weights(shapes)
    forward(ours + theirs).backward()
    own, bare, paddles = race(
        rounds,
        ours=lambda: pm.sync_gradients(ours, layout),
        bare=bare_all_reduce(shapes),
        paddles=lambda: fused_allreduce_gradients(theirs, None),
    )
    return [own, bare.beside(own, as_share=True), paddles.beside(own)]


def time_step(shapes: Shapes, rounds: int) -> list[object]:
    own, alone, bare = race(
        rounds,
        ours=training(shapes, zero(1)),
        alone=training(shapes, lambda inner: inner),
        bare=bare_all_reduce(shapes),
    )
    both = Timing(np.add(alone.rounds, bare.rounds).tolist())
    return [own, f"{alone} + {bare} ({own.speed_over(both):.0%})"]


def time_zero(shapes: Shapes, rounds: int) -> list[object]:
    ours = training(shapes, zero(dist.get_world_size()))
    own, fleets = race(rounds, ours=ours, fleets=training(shapes, fleet.distributed_optimizer))
    return [own, fleets.beside(own)]


def bytes_per_element(shapes: Shapes, dtype: str, sharding: int) -> float:
    before, parameters = harness.bytes_in_use(), weights(shapes, dtype)
    optimizer = zero(sharding)(adamw(parameters))
    for _ in range(2):
        for each in parameters:
            each.clone().backward()
        optimizer.step()
        optimizer.clear_grad()
    return harness.worst_rank(harness.bytes_in_use() - before) / sum(map(prod, shapes))


def init_fleet() -> None:
    """Its groups are all ranks or one. Made anew on gloo, they can hang."""
    strategy, world, new_group = fleet.DistributedStrategy(), dist.get_group(0), dist.new_group
    strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": world.nranks}
    with mock.patch.object(
        dist, "new_group", lambda ranks, **_: world if ranks[1:] else new_group(ranks)
    ):
        fleet.init(is_collective=True, strategy=strategy)


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=11)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=["gpt2", "tiny"])
    parser.add_argument("--small", action="store_true", help="use a few tiny tensors")
    options = parser.start(arguments)
    shapes = {name: shrunk(each) if options.small else each for name, each in WORKLOADS.items()}
    dist.init_parallel_env()
    table = Table("weights", "sharding", "resident bytes a parameter", "on paper")
    for dtype in ("float32", "bfloat16"):
        for sharding in (1, dist.get_world_size()):
            measured = bytes_per_element(shapes[options.workloads[0]], dtype, sharding)
            expected = 8 + 8 / sharding if dtype == "float32" else 6 + 12 / sharding
            table.row(dtype, sharding, f"{measured:.2f}", f"{expected:g}")
    for measure, *titles in [
        (time_sync, "sync_gradients", "ours", "bare all-reduce", "fused_allreduce_gradients"),
        (time_step, "step, sharding=1", "ours", "one process + bare all-reduce"),
        (time_zero, "step, ZeRO", "ours", "fleet's stage 1"),
    ]:
        if measure is time_zero:
            init_fleet()
        table = Table(*titles)
        for workload in options.workloads:
            table.row(workload, *measure(shapes[workload], options.rounds))


if __name__ == "__main__":
    main()
