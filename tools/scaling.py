"""Shows that time and memory grow linearly, what the host pays a tensor, and that a soak is flat.

Exits with an error if memory is over its limit or grows.
"""

import ctypes
import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import paddle

import paddle_moe as pm
from paddle_moe.clip.gradients import Gradients
from paddle_moe.optimizer.update import Update

MIB = 2**20


def resident() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def seconds(call: Callable[[], object], rounds: int = 21) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def parameters(count: int, size: int) -> list[paddle.Tensor]:
    made = [
        paddle.base.framework.EagerParamBase.from_tensor(paddle.ones([size])) for _ in range(count)
    ]
    for index, parameter in enumerate(made):
        parameter.is_expert = index % 2 == 0
        parameter._copy_gradient_from(paddle.ones([size]))
    return made


def measure(count: int, size: int) -> bool:
    weights = parameters(count, size)
    pairs = [(weight, weight.grad) for weight in weights]
    clip, inner = (pm.ClipGradByGlobalNorm(100.0, layout=pm.Layout()) for _ in range(2))

    def clip_lower() -> None:
        clip.clip_norm *= 0.9
        clip(pairs)

    before = resident()
    clip_lower()
    extra = resident() - before
    optimizer = pm.optimizer.AdamW(parameters=weights, grad_clip=inner)
    optimizer.step()

    update, job = Update(optimizer.rule_state), optimizer.job()

    # Reading the tensors into tables is all that the host does on a GPU, besides the launches.
    def read_for_step() -> None:
        gradients = Gradients([weights], pm.ops.Source.PARAMETERS)
        update.load(job, job.groups, gradients)
        inner.judge.refusal_of(gradients)

    calls = [
        clip_lower,
        optimizer.step,
        lambda: clip.judge.refusal_of(Gradients([pairs], pm.ops.Source.PAIRS)),
    ]
    whole_clip, whole_step, host_clip, host_step = map(seconds, [*calls, read_for_step])
    cells = [
        f"{count:,} x {size:,}",
        *(f"{each * 1e3:.3g} ms" for each in (whole_clip, whole_step)),
    ]
    cells += [f"{each / count * 1e6:.2f} µs" for each in (host_clip, host_step)]
    print(f"| {' | '.join(cells)} | {extra / MIB:.1f} MiB |", flush=True)
    return extra < max(16 * MIB * max(1, count / 10_000), 0.01 * 4 * count * size)


def soak(steps: int = 10_000) -> bool:
    weights, random = parameters(50, 1000), np.random.default_rng(0)
    groups = pm.split_params_into_different_groups_for_optimizer(weights)
    clip = pm.ClipGradByGlobalNorm(1.0, layout=pm.Layout())
    optimizer = pm.optimizer.AdamW(parameters=groups, grad_clip=clip)
    sizes = []
    for step in range(1, steps + 1):
        for weight in weights:  # new gradients every step, and not for the same weights
            weight.clear_gradient(False)
            weight.main_grad = paddle.ones([1000]) if random.random() < 0.9 else None
        optimizer.step()
        clip([(weight, weight.main_grad) for weight in weights])
        if step % (steps // 10) == 0:
            sizes.append(resident())
    growth = (sizes[-1] - sizes[0]) / MIB
    print(f"\nFrom step {steps // 10:,} to step {steps:,}, memory grew by {growth:.2f} MiB.")
    return growth < 1


if __name__ == "__main__":
    paddle.set_device("cpu")
    pm.set_num_threads(2)
    print("| tensors | clip | clip + AdamW | host, clip | host, clip + AdamW | the clip's memory |")
    print("|---" * 6 + "|")
    within = [
        measure(*shape) for shape in [(10_000, 256), (100_000, 256), (300, 65_536), (300, 655_360)]
    ]
    sys.exit(0 if soak() and all(within) else "Memory is over its limit.")
