"""Times sync_gradients and DistributedOptimizer beside Paddle's: launch.py 2 bench_reduce.py

Contenders take turns. A time is the median of the slower rank's, and a ratio the median of each
round's. Backward is the cheapest there is, a fill of each gradient, which flatters no ratio.
"""

import argparse
import ctypes
import gc
import time
from collections.abc import Callable
from math import prod
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

import paddle_moe as pm
from workloads import WORKLOADS

Call = Callable[[], object]
Contender = Callable[[], Call]  # what it does before it gives the call is not timed


def say(*cells: object) -> None:
    if dist.get_rank() == 0:
        print(f"| {' | '.join(map(str, cells))} |" if cells else "", flush=True)


def heading(*cells: str) -> None:
    say()
    say(*cells)
    say(*["---"] * len(cells))


def race(rounds: int, *contenders: Contender) -> np.ndarray:
    """Seconds for each contender and round."""
    seconds = np.zeros((len(contenders), rounds + 3))
    gc.collect()
    gc.freeze()
    for number in range(rounds + 3):  # the first three also compare the weights
        for index, prepare in enumerate(contenders):
            call = prepare()
            wait_for_all()
            start = time.perf_counter()
            call()
            wait_for_all()
            seconds[index, number] = time.perf_counter() - start
    gc.unfreeze()
    slowest = paddle.to_tensor(seconds)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.numpy()[:, 3:]


def wait_for_all() -> None:
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()
    dist.barrier()


def milliseconds(seconds: np.ndarray) -> str:
    return f"{median(seconds) * 1e3:.4g} ms"


def weights(workload: str, dtype: str = "float32") -> list[paddle.Tensor]:
    make = paddle.base.framework.EagerParamBase.from_tensor
    return [make(paddle.ones(shape, dtype)) for shape in WORKLOADS[workload]]


def forward(parameters: list[paddle.Tensor]) -> paddle.Tensor:
    return paddle.add_n([each.sum() for each in parameters])


def bare_all_reduce(workload: str) -> Contender:
    flat = paddle.zeros([sum(map(prod, WORKLOADS[workload]))])
    return lambda: lambda: dist.all_reduce(flat)


def adamw(parameters: list[paddle.Tensor]) -> Any:
    clip = pm.ClipGradByGlobalNorm(1.0)
    return pm.optimizer.AdamW(parameters=parameters, grad_clip=clip)


def training(workload: str, wrap: Callable[[Any], Any]) -> Contender:
    parameters = weights(workload)
    optimizer = wrap(adamw(parameters))

    def prepare() -> Call:
        loss = forward(parameters)
        return lambda: (loss.backward(), optimizer.step(), optimizer.clear_grad())

    return prepare


def zero(sharding: int, **options: Any) -> Callable[[Any], Any]:
    return lambda inner: pm.optimizer.DistributedOptimizer(
        inner, pm.Layout(sharding=sharding), **options
    )


def time_sync(workload: str, rounds: int) -> None:
    layout, ours, theirs = pm.Layout(), weights(workload), weights(workload)
    forward(ours + theirs).backward()
    own, bare, paddles = race(
        rounds,
        lambda: lambda: pm.sync_gradients(ours, layout),
        bare_all_reduce(workload),
        lambda: lambda: fused_allreduce_gradients(theirs, None),
    )
    ratios = f"({median(bare / own):.0%})", f"({median(paddles / own):.2f}x)"
    say(
        workload,
        milliseconds(own),
        *(f"{milliseconds(t)} {r}" for t, r in zip((bare, paddles), ratios, strict=True)),
    )


def time_step(workload: str, rounds: int) -> None:
    contenders = training(workload, zero(1)), training(workload, lambda inner: inner)
    own, alone, bare = race(rounds, *contenders, bare_all_reduce(workload))
    parts = f"{milliseconds(alone)} + {milliseconds(bare)}"
    say(workload, milliseconds(own), f"{parts} ({median((alone + bare) / own):.0%})")


def time_zero(workload: str, rounds: int) -> None:
    ours = training(workload, zero(dist.get_world_size()))
    own, fleets = race(rounds, ours, training(workload, fleet.distributed_optimizer))
    say(workload, milliseconds(own), f"{milliseconds(fleets)} ({median(fleets / own):.2f}x)")


def resident() -> int:
    gc.collect()
    if paddle.get_device() != "cpu":
        return paddle.device.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def measure_memory(workload: str, dtype: str, sharding: int) -> None:
    before, parameters = resident(), weights(workload, dtype)
    optimizer = zero(sharding)(adamw(parameters))
    for _ in range(2):
        for each in parameters:
            each.clone().backward()
        optimizer.step()
        optimizer.clear_grad()
    own = (resident() - before) / sum(map(prod, WORKLOADS[workload]))
    expected = 8 + 8 / sharding if dtype == "float32" else 6 + 12 / sharding
    say(dtype, sharding, f"{own:.2f}", f"{expected:g}")


def init_fleet() -> None:
    """Its groups are all ranks or one. Made anew on gloo, they can hang."""
    strategy, world, new_group = fleet.DistributedStrategy(), dist.get_group(0), dist.new_group
    strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": world.nranks}
    with mock.patch.object(
        dist, "new_group", lambda ranks, **_: world if ranks[1:] else new_group(ranks)
    ):
        fleet.init(is_collective=True, strategy=strategy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=["gpt2", "tiny"])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    dist.init_parallel_env()
    heading("weights", "sharding", "resident bytes a parameter", "on paper")
    for dtype in ("float32", "bfloat16"):
        for sharding in (1, dist.get_world_size()):
            measure_memory(options.workloads[0], dtype, sharding)
    for measure, *titles in [
        (time_sync, "sync_gradients", "ours", "bare all-reduce", "fused_allreduce_gradients"),
        (time_step, "step, sharding=1", "ours", "one process + bare all-reduce"),
        (time_zero, "step, ZeRO", "ours", "fleet's stage 1"),
    ]:
        if measure is time_zero:
            init_fleet()
        heading(*titles)
        for workload in options.workloads:
            measure(workload, options.rounds)


if __name__ == "__main__":
    main()
