"""Muon's clipped step beside bare matmuls and PyTorch's Muon, and the memory that it takes.

Under `tools/launch.py 2`, it times the iteration with and without ZeRO instead.
"""

import argparse
import time
import timeit
from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest import mock

import paddle
import paddle.distributed as dist
import torch

import contenders
import paddle_moe as pm
from bench import cell, take_turns
from bench_loading import measured
from contenders import Case, Contender
from paddle_moe.comm import collectives
from paddle_moe.optimizer.matrices import iteration, rounds
from workloads import WORKLOADS, Shapes

STACK = (32, 384, 1024)
# PyTorch's Muon takes matrices alone, so embeddings and vectors are left out for all.
MATRICES = {
    "gpt2": [each for each in WORKLOADS["gpt2"][2:] if len(each) == 2],
    "moe-fine": WORKLOADS["moe-fine"],
    "few": [(96, 256)] * 8,
}
ON_GPU = paddle.get_device().startswith("gpu")


def weights_of(shapes: Shapes, dtype: str = "float32") -> list[paddle.Tensor]:
    return [weight for weight, _ in contenders.paddle_pairs(Case(shapes, dtype, True, ON_GPU, 2))]


def ours(shapes: Shapes) -> Contender:
    clip = pm.ClipGradByGlobalNorm(1.0)
    optimizer = pm.optimizer.Muon(parameters=weights_of(shapes), grad_clip=clip)
    return lambda _: optimizer.step()


def bare_matmuls(shape: tuple[int, ...]) -> Contender:
    """Of the textbook's iteration, with no sums between them."""
    x = paddle.randn(shape) / shape[-1]

    def run(_: float) -> None:
        for _ in range(5):
            gram = paddle.matmul(x, x, transpose_y=True)
            paddle.matmul(gram, gram)
            paddle.matmul(gram, x)

    return run


def seconds_inside(module: Any, name: str, run: Callable[[], object]) -> float:
    """How long `run` spends in that function. On a GPU it counts only the launches."""
    real, spent = getattr(module, name), [0.0]

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = real(*arguments)
        spent[0] += time.perf_counter() - start
        return result

    with mock.patch.object(module, name, timed):
        run()
    return spent[0]


def share_of_matmuls(step: Contender) -> float:
    start = time.perf_counter()
    return seconds_inside(iteration, "_product", lambda: step(1)) / (time.perf_counter() - start)


def matmul_speeds() -> str:
    """What the two libraries' matmuls reach, each in the type that its Muon uses."""
    side = 768
    ours, theirs = paddle.randn([side, side]), torch.randn(side, side)
    made = {"Paddle in float32": ours, "PyTorch in float32": theirs}
    made["PyTorch in bfloat16"] = theirs.bfloat16()
    best = {n: min(timeit.repeat(lambda x=x: x @ x, number=1, repeat=200)) for n, x in made.items()}
    return ", ".join(f"{name} {2 * side**3 / each / 1e9:.0f}" for name, each in best.items())


def working_megabytes(count: int) -> float:
    """What a step adds to the peak of this process, beside the state."""
    weights = weights_of([STACK[1:]] * count)
    optimizer = pm.optimizer.Muon(parameters=weights, ns_steps=2)
    for each in weights:
        optimizer.rule_state.create(each, {})
    return measured(optimizer.step)[2] / 2**20


def alone(options: argparse.Namespace) -> None:
    for library in (pm, torch, paddle.base.core):
        library.set_num_threads(2)
    limits = [1.0] * (options.rounds + 2)
    print("| workload | ours | peer | its time | our share in matmuls |\n|---|---|---|---|---|")
    for name in ["stack", *options.workloads]:
        shapes = [tuple(options.stack)] if name == "stack" else MATRICES[name]
        made = {"ours": ours(shapes)}
        if name == "stack":
            made["15 matmuls"] = bare_matmuls(shapes[0])
        else:
            case = Case(shapes, "float32", True, ON_GPU, 2)
            made["PyTorch"] = contenders.pytorch(case, torch.optim.Muon)
        times, peer = take_turns(made, limits, ON_GPU), list(made)[1]
        cells = name, cell(times, "ours"), peer, cell(times, peer)
        print(f"| {' | '.join(cells)} | {share_of_matmuls(made['ours']):.0%} |", flush=True)
    if ON_GPU:
        return
    print(f"GFLOP/s: {matmul_speeds()}.")
    for count in options.counts:
        print(f"Working memory for {count} matrices: {working_megabytes(count):.0f} MB.")


def on_ranks(options: argparse.Namespace) -> None:
    layout = pm.Layout(sharding=dist.get_world_size())
    say = print if layout.rank == 0 else lambda *_: None
    for name in options.workloads:
        own = pm.optimizer.Muon(parameters=weights_of(MATRICES[name]))
        shared = pm.optimizer.Muon(parameters=weights_of(MATRICES[name]))
        shared, ratios = pm.optimizer.DistributedOptimizer(shared, layout), []
        calls = Counter[str]()
        for _ in range(options.rounds):
            whole = seconds_inside(rounds, "orthogonalised", own.step)
            with mock.patch.object(collectives, "all_to_all", wraps=collectives.all_to_all) as sent:
                part = seconds_inside(rounds, "orthogonalised", shared.step)
            shared.clear_grad()
            calls[name] = sent.call_count
            ratios.append(max(collectives.all_gather_json(part / whole, layout.world)))
        say(f"{name}: the slowest rank iterates for {median(ratios):.0%} of the time alone, with ")
        say(f"  {calls[name]} all-to-alls for {len(MATRICES[name])} matrices.")
    for kind in ("Muon", "AdamW"):
        for is_compact in (False, True):
            weights = weights_of([(64, 256)] * 64, "bfloat16")
            inner = getattr(pm.optimizer, kind)(parameters=weights, compact_state=is_compact)
            pm.optimizer.DistributedOptimizer(inner, layout).step()
            held = (tensor for each in weights for tensor in inner.rule_state.of(each).values())
            size = sum(int(each.size) * each.element_size() for each in held) / 64**2 / 256
            most = max(collectives.all_gather_json(size, layout.world))
            say(f"{kind}{', compact' * is_compact}: {most:.3f} bytes of state for each element.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=MATRICES, default=["gpt2", "moe-fine"])
    parser.add_argument("--stack", nargs=3, type=int, default=STACK)
    parser.add_argument("--counts", nargs="*", type=int, default=[32, 320], help="for the memory")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    return on_ranks(options) if dist.get_world_size() > 1 else alone(options)


if __name__ == "__main__":
    main()
