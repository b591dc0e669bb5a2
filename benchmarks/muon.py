"""Times Muon's clipped step beside bare matmuls and PyTorch's Muon, and measures its memory.

On a GPU ours steps bf16 weights, with the symmetric kernel if it is available, and without it.
Under `tools/launch.py 2`, it times the Newton-Schulz iteration with and without ZeRO instead.
"""

import argparse
import itertools
from dataclasses import replace
from statistics import median
from typing import Any
from unittest import mock

import paddle
import paddle.distributed as dist
import torch

import contenders
import harness
import paddle_moe as pm
from contenders import Setup
from harness import Call, Table
from paddle_moe.comm import collectives
from paddle_moe.kernels import launch
from paddle_moe.optimizer.muon import rounds
from torch_views import parameter
from workloads import MATRICES, Shapes

STACK = (32, 384, 1024)
ON_CPU, ON_GPU = ["gpt2", "moe-fine"], ["experts", "gpt2-xl", "dense-8b", "untuned"]


def weights_of(shapes: Shapes, dtype: str = "float32") -> list[paddle.Tensor]:
    return [parameter(shape, dtype) for shape in shapes]


def bare_matmuls(shape: tuple[int, ...]) -> Call:
    """The matmuls of the textbook's iteration, with no sums between them."""
    x = paddle.randn(shape) / shape[-1]

    def run() -> None:
        for _ in range(5):
            gram = paddle.matmul(x, x, transpose_y=True)
            paddle.matmul(gram, gram)
            paddle.matmul(gram, x)

    return run


def seconds_inside(module: Any, name: str, run: Call) -> tuple[float, float]:
    """Returns how long `run` spends in that function on this rank, and how long it takes in all."""
    real, spent = getattr(module, name), []

    def timed(*arguments: Any) -> Any:
        start, result = harness.idle_clock(), real(*arguments)
        spent.append(harness.idle_clock() - start)
        return result

    with mock.patch.object(module, name, timed):
        whole = harness.time_call(run).seconds
    return sum(spent), whole


def report_matmul_speeds(side: int) -> None:
    """Shows what the two libraries' matmuls reach, each in the dtype that its Muon uses."""
    ours, theirs = paddle.randn([side, side]), torch.randn(side, side)
    matrices = {"Paddle in float32": ours, "PyTorch in float32": theirs}
    matrices["PyTorch in bfloat16"] = theirs.bfloat16()
    table = Table("matmul", "GFLOP/s at best")
    for name, x in matrices.items():
        best = min(harness.time_alone(lambda x=x: x @ x, rounds=200).rounds)
        table.row(name, f"{2 * side**3 / best / 1e9:.0f}")


def working_memory(shape: tuple[int, ...], count: int) -> float:
    """Returns what a step adds to the peak of this process, beside the optimizer state."""
    weights = weights_of([shape] * count)
    optimizer = pm.optimizer.Muon(parameters=weights, ns_steps=2)
    for each in weights:
        optimizer.rule_state.create(each, {})
    return harness.peak_memory(optimizer.step).over_start


def in_one_process(options: argparse.Namespace) -> None:
    table = Table("workload", "ours", "peer", "its time", "our share in the iteration", "no Triton")
    for name in ["stack", *options.workloads]:
        shapes = [tuple(options.stack)] if name == "stack" else MATRICES[name]
        setup = Setup(shapes, "float32", "Muon")
        own = replace(setup, dtype="bfloat16") if harness.on_gpu() else setup
        calls = {"ours": contenders.ours(own, attributes=False)}
        if name == "stack":
            calls["15 matmuls"] = bare_matmuls(shapes[0])
        else:
            calls["PyTorch"] = contenders.pytorch(setup, torch.optim.Muon)
        ours, peer = harness.time_in_turns(calls, options.rounds).values()
        inside, whole = seconds_inside(rounds, "orthogonalised", calls["ours"])
        fallback = "the same"
        if harness.on_gpu():
            with mock.patch.object(launch, "is_available", return_value=False):
                fallback = harness.time_alone(calls["ours"], rounds=options.rounds).beside(ours)
        table.row(name, ours, list(calls)[1], peer.beside(ours), f"{inside / whole:.0%}", fallback)
    if harness.on_gpu():
        return
    report_matmul_speeds(side=2 * options.stack[1])
    table = Table("matrices", "working memory")
    for count in options.counts:
        table.row(count, f"{working_memory(tuple(options.stack[1:]), count) / 2**20:.0f} MiB")


def iteration_under_zero(shapes: Shapes, layout: pm.Layout, count: int) -> tuple[float, int]:
    """Returns the slowest rank's iteration time over that without ZeRO, and the all-to-alls."""
    alone = pm.optimizer.Muon(parameters=weights_of(shapes))
    inner = pm.optimizer.Muon(parameters=weights_of(shapes))
    sharded = pm.optimizer.DistributedOptimizer(inner, layout)

    def time_sharded() -> tuple[float, int]:
        with mock.patch.object(collectives, "all_to_all", wraps=collectives.all_to_all) as sent:
            seconds, _ = seconds_inside(rounds, "orthogonalised", sharded.step)
        sharded.clear_grad()
        return seconds, sent.call_count

    turns = {"alone": lambda: seconds_inside(rounds, "orthogonalised", alone.step)}
    found = harness.take_turns(turns | {"sharded": time_sharded}, count, warm_up=0)
    ratios = [part / whole for (whole, _), (part, _) in zip(*found.values(), strict=True)]
    return median(harness.worst_rank(ratios)), found["sharded"][-1][1]


def on_ranks(options: argparse.Namespace) -> None:
    layout = pm.Layout(sharding=dist.get_world_size())
    torch.manual_seed(0)  # PyTorch draws the weights, and replicas must start alike
    table = Table("workload", "matrices", "time in the iteration, over that alone", "all-to-alls")
    for name in options.workloads:
        share, all_to_alls = iteration_under_zero(MATRICES[name], layout, options.rounds)
        table.row(name, len(MATRICES[name]), f"{share:.0%}", all_to_alls)
    table = Table("optimizer", "state", "a rank's bytes for each bfloat16 element")
    for kind, is_compact in itertools.product(["Muon", "AdamW"], [False, True]):
        weights = weights_of([(64, 256)] * 64, "bfloat16")
        inner = getattr(pm.optimizer, kind)(parameters=weights, compact_state=is_compact)
        pm.optimizer.DistributedOptimizer(inner, layout).step()
        held = (tensor for each in weights for tensor in inner.rule_state.of(each).values())
        size = sum(int(each.size) * each.element_size() for each in held) / 64**2 / 256
        table.row(kind, "compact" if is_compact else "full", f"{harness.worst_rank(size):.3f}")


def main(arguments: list[str] | None = None) -> None:
    is_launched = dist.get_world_size() > 1
    parser = harness.Parser(__doc__, rounds=3, threads=None if is_launched else 2)
    parser.add_argument("--workloads", nargs="*", choices=MATRICES)
    parser.add_argument("--stack", nargs=3, type=int, default=STACK)
    parser.add_argument("--counts", nargs="*", type=int, default=[32, 320], help="for the memory")
    options = parser.start(arguments)
    if options.workloads is None:
        options.workloads = ON_GPU if harness.on_gpu() else ON_CPU
    (on_ranks if is_launched else in_one_process)(options)


if __name__ == "__main__":
    main()
